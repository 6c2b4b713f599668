"""Child processes that are waited for with a limit, and never left behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import textwrap
import time
from typing import Callable

GRACE_SECONDS = 15


class Failure(Exception):
    """The harness cannot go on with what it was doing."""


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Process:
    """A command in a process group of its own, which is stopped on leaving `with`."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile("a+b")
        self.child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            # Until the child is reaped, nobody else can have its group's number.
            if not self.ended():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.child.pid, number)
                wait_until(self.ended, GRACE_SECONDS)

    def status(self) -> int | None:
        return self.child.poll()

    def ended(self) -> bool:
        return self.status() is not None

    def finish(self, seconds: float) -> bool:
        """Closes its stdin, and says whether it ended in time."""
        assert self.child.stdin
        self.child.stdin.close()
        return wait_until(self.ended, seconds)

    def output(self) -> str:
        """Its stdout and stderr together."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()

    def tail(self, lines: int = 15) -> str:
        return textwrap.indent("\n".join(self.output().splitlines()[-lines:]), "  | ")


def run(command: list[str], env: dict[str, str], seconds: float) -> Process:
    with Process(command, env) as process:
        if not process.finish(seconds):
            raise Failure(
                f"`{' '.join(command)}` took over {seconds} s\n{process.tail()}"
            )
    return process
