"""A gpulease server in a scratch folder, apart from the host's own."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import processes
from processes import Failure, Process, wait_until

# Settings that would lead to another server, or change how a framework allocates.
DROPPED = ("GPULEASE_", "PYTORCH_", "XLA_", "JAX_", "TF_", "CUPY_GPU_MEMORY_LIMIT")


class Server:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name == "GPULEASE_SIM_DIR" or not name.startswith(DROPPED)
        }
        self.env.update(GPULEASE_RUNTIME_DIR=str(folder), GPULEASE_IDLE_EXIT="2s")

    def run(self, *arguments: str) -> Process:
        return processes.run([self.binary, *arguments], self.env, 120)

    def acquire(
        self, mib: int, flags: list[str], command: list[str], env: dict[str, str]
    ) -> Process:
        request = ["acquire", "--mem", f"{mib}M", "--wait", "30s", *flags]
        return Process([self.binary, *request, "--", *command], {**self.env, **env})

    def card_with_room(self, mib: int) -> str:
        """Has gpulease choose a card, and gives its UUID."""
        request = ["acquire", "-q", "--no-wait", "--mem", f"{mib}M"]
        job = self.run(*request, "--", "printenv", "GPULEASE_GPU_UUIDS")
        uuids = [line for line in job.output().splitlines() if line.startswith("GPU-")]
        if job.status() != 0 or not uuids:
            raise Failure(f"could not lease {mib} MiB\n{job.tail()}")
        return uuids[0]

    def await_exit(self) -> None:
        """It started on demand and exits when idle. Its folder must last until then."""

        def gone(pid: int) -> bool:
            try:
                return ") Z " in Path(f"/proc/{pid}/stat").read_text()
            except OSError:
                return True

        with contextlib.suppress(Failure, ValueError):
            pid = json.loads(self.run("status", "--json").output())["server"]["pid"]
            wait_until(lambda: gone(pid), 30)


@contextlib.contextmanager
def own_server(binary: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="hardware-", dir="/var/tmp") as folder:
        server = Server(binary, Path(folder))
        try:
            yield server
        finally:
            server.await_exit()
