"""Read-only NVML through ctypes, so that no figure depends on gpulease."""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_uint, c_ulonglong, c_void_p

from processes import Failure

PATIENCE_SECONDS = 30
NOT_AVAILABLE = 2**64 - 1
MOST_PROCESSES = 1024


class Memory(ctypes.Structure):
    _fields_ = [("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong)]


class ProcessInfo(ctypes.Structure):
    _fields_ = [
        ("pid", c_uint),
        ("used", c_ulonglong),
        ("gpu_instance", c_uint),
        ("compute_instance", c_uint),
    ]


class Card:
    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.library = ctypes.CDLL("libnvidia-ml.so.1")
        self.require("nvmlInit_v2")
        self.handle = self.find()
        self.model = self.text("nvmlDeviceGetName", self.handle)
        self.driver = self.text("nvmlSystemGetDriverVersion")

    def call(self, name: str, *arguments: object) -> int:
        """NVML can hang beyond interruption, so each call has a thread to abandon."""
        function, codes = getattr(self.library, name), []
        thread = threading.Thread(
            target=lambda: codes.append(function(*arguments)), daemon=True
        )
        thread.start()
        thread.join(PATIENCE_SECONDS)
        if not codes:
            raise Failure(f"{name} did not return")
        return codes[0]

    def require(self, name: str, *arguments: object) -> None:
        if code := self.call(name, *arguments):
            raise Failure(f"{name} returned {code}")

    def text(self, name: str, *arguments: object) -> str:
        buffer = ctypes.create_string_buffer(96)
        self.require(name, *arguments, buffer, len(buffer))
        return buffer.value.decode()

    def find(self) -> c_void_p:
        count, handle = c_uint(), c_void_p()
        self.require("nvmlDeviceGetCount_v2", byref(count))
        for index in range(count.value):
            # The count includes cards that this user may not open.
            opened = not self.call(
                "nvmlDeviceGetHandleByIndex_v2", index, byref(handle)
            )
            if opened and self.text("nvmlDeviceGetUUID", handle) == self.uuid:
                return handle
        raise Failure(f"NVML does not list {self.uuid}")

    def used_mib(self) -> int:
        memory = Memory()
        self.require("nvmlDeviceGetMemoryInfo", self.handle, byref(memory))
        return memory.used >> 20

    def processes_mib(self) -> dict[int, int]:
        """Use by PID. Containers, WSL2 and old drivers list none, or give no sizes."""
        name = "nvmlDeviceGetComputeRunningProcesses_v3"
        # Twice the room, since early R535 drivers write wider entries.
        count, entries = c_uint(MOST_PROCESSES), (ProcessInfo * (2 * MOST_PROCESSES))()
        if not hasattr(self.library, name):
            return {}
        if self.call(name, self.handle, byref(count), entries):
            return {}
        listed = entries[: count.value]
        return {it.pid: it.used >> 20 for it in listed if 0 < it.used < NOT_AVAILABLE}
