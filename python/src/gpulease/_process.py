"""This process and those below it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from .v1 import host_pb2


def _stat(pid: int | str) -> list[bytes]:
    """The fields from the third on. The second is a name, which may hold anything."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def identity() -> host_pb2.Process:
    return host_pb2.Process(pid=os.getpid(), start=int(_stat("self")[19]))


def name() -> str:
    """The program's and the script's base names. Other arguments may hold secrets, and never leave this process."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    script = module or os.path.basename(getattr(main, "__file__", None) or "")
    return f"python {script}".encode(errors="replace")[:200].decode(errors="ignore").strip()


def has_started_cuda() -> bool:
    """Asks a driver that is loaded already a question that it answers only after `cuInit`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def descendants() -> list[int]:
    """Parents come before their children."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(_stat(pid)[1]), []).append(int(pid))
    found = children.pop(os.getpid(), [])
    for parent in found:
        found.extend(children.pop(parent, []))
    return found


def signal_all(pids: list[int], signal: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal)
