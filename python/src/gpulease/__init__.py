"""Lease GPU memory from gpulease.

`acquire` takes a lease for the running process, and `Client` is for schedulers. The messages that they return are in
`gpulease.v1`.
"""

from . import _forks  # noqa: F401 (it must be the first to import grpc)
from ._client import Client, Update
from ._errors import (
    Busy,
    Conflict,
    CudaStarted,
    Error,
    InUse,
    Invalid,
    Limit,
    NeverFits,
    NoRoom,
    NotAllowed,
    NotFound,
    NotGranted,
    TooNew,
    Unauthenticated,
    Unreachable,
    WrongState,
)
from ._lease import Lease, acquire
from ._request import request

__all__ = [
    "Busy",
    "Client",
    "Conflict",
    "CudaStarted",
    "Error",
    "InUse",
    "Invalid",
    "Lease",
    "Limit",
    "NeverFits",
    "NoRoom",
    "NotAllowed",
    "NotFound",
    "NotGranted",
    "TooNew",
    "Unauthenticated",
    "Unreachable",
    "Update",
    "WrongState",
    "acquire",
    "request",
]
