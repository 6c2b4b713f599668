"""The job's environment. It is built here from typed fields: no path or variable comes from a server."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Mapping

from ._site import Site
from .v1 import host_pb2, lease_pb2

_CARD = re.compile(r"[0-9]{1,9}(:[0-9]{1,9})?|(GPU|MIG)-[0-9a-z/-]+", re.IGNORECASE)
_MAX_CARDS = 64


def limit(request: lease_pb2.Request) -> None:
    """Adds what the environment says of a request: the cards that it may have, and the lease that it is made in."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        # As in CUDA, the first entry that is no card ends the list.
        cards = itertools.takewhile(_CARD.fullmatch, map(str.strip, visible.split(",")[:_MAX_CARDS]))
        request.visible.CopyFrom(lease_pb2.VisibleDevices(ids=cards))
    if re.fullmatch(r"[a-z0-9]{8}", parent := os.environ.get("GPULEASE_LEASE", "")):
        request.parent_lease_id = parent


def for_grant(site: Site, lease_id: str, grant: host_pb2.HoldResponse.Granted, uuids: bool) -> dict[str, str]:
    by_uuid = ",".join(device.uuid for device in grant.devices)
    by_index = ",".join(map(str, grant.cuda_indices))
    return {
        "CUDA_VISIBLE_DEVICES": by_uuid if uuids or _indices_mislead(grant) else by_index,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPULEASE_LEASE": lease_id,
        "GPULEASE_MEM_MIB": str(min(device.budget_mib for device in grant.devices)),
        "GPULEASE_GPU_UUIDS": by_uuid,
        **({"GPULEASE_SOCKET": site.given} if site.given else {}),
    }


def _indices_mislead(grant: host_pb2.HoldResponse.Granted) -> bool:
    if len(grant.cuda_indices) != len(grant.devices) or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        return True
    if grant.HasField("simulation"):
        # A process that was not started on the stand-in driver would take an index for a real card's.
        return "GPULEASE_SIM_DIR" not in os.environ
    cards = [path for path in glob.glob("/dev/nvidia*") if path.removeprefix("/dev/nvidia").isdigit()]
    return bool(cards) and sum(os.access(card, os.W_OK) for card in cards) != grant.host_gpus


def apply(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
