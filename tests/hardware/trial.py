"""Runs one case beside the neighbour, and watches it through NVML."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import cases
import reports
from libnvml import Card
from processes import Failure, wait_until
from server import Server

HERE = Path(__file__).resolve().parent
CASE_SECONDS = 300


class Neighbour:
    def __init__(self, server: Server, card: Card, mib: int) -> None:
        self.report = server.folder / "neighbour.json"
        command = [sys.executable, str(HERE / "neighbour.py"), str(self.report)]
        self.process = server.acquire(mib, ["--gpu-ids", card.uuid], command, {})

    def __enter__(self) -> Neighbour:
        if not self.is_working(120):
            self.process.__exit__()
            raise Failure(f"the neighbour did not start\n{self.process.tail()}")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.__exit__()

    def is_working(self, seconds: float = 10) -> bool:
        """Waits for one more round. The neighbour exits at its first error."""
        before, ended = reports.read(self.report), self.process.ended
        moved = wait_until(
            lambda: ended() or reports.read(self.report) != before, seconds
        )
        return moved and not ended()

    def finish(self) -> bool:
        """Tells it to stop, and says whether it never failed."""
        return (
            self.is_working() and self.process.finish(30) and not self.process.status()
        )


class Peaks:
    """The most that NVML has shown, for the card and for each process."""

    def __init__(self, card: Card) -> None:
        self.card, self.used = card, 0
        self.by_pid: dict[int, int] = {}

    def sample(self) -> None:
        self.used = max(self.used, self.card.used_mib())
        for pid, used in self.card.processes_mib().items():
            self.by_pid[pid] = max(self.by_pid.get(pid, 0), used)


def observe(
    server: Server, card: Card, neighbour: Neighbour, python: str, name: str, mib: int
) -> cases.Observation:
    case, before, during = cases.ALL[name], Peaks(card), Peaks(card)
    # The last job's memory goes back. Then the baseline is taken as a peak too, so that
    # the neighbour's block is in both figures.
    time.sleep(1)
    wait_until(before.sample, 0.5)

    report_file = server.folder / f"{name}.json"
    result_file = server.folder / f"{name}-result.json"
    flags = ["--gpu-ids", card.uuid, "--result-file", str(result_file)]
    flags += ["--time", f"{CASE_SECONDS}s"]
    command = [python, str(HERE / "workloads.py"), case.workload, str(report_file)]
    with server.acquire(mib, flags, command, case.env) as job:

        def sample_until_ended() -> bool:
            during.sample()
            return job.ended()

        wait_until(sample_until_ended, CASE_SECONDS + 60)

    report, result = reports.read(report_file), reports.read(result_file)
    own = during.by_pid.get(report.get("pid", -1))
    return cases.Observation(
        version=report.get("version"),
        sizes_mib=report.get("sizes_mib", {}),
        out_of_memory=report.get("out_of_memory", False),
        peak_mib=own or during.used - before.used,
        source="process" if own else "card",
        status=job.status(),
        reason=result.get("reason"),
        reported_peak_mib=result.get("peak_mib"),
        output=job.output(),
        tail=job.tail(),
        neighbour_ran_on=neighbour.is_working(),
    )
