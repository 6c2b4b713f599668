"""A lease for the running process."""

from __future__ import annotations

import atexit
import math
import os
from collections.abc import Callable, Iterable

from . import _environment, _forks, _process
from ._errors import Conflict, CudaStarted, Invalid
from ._keeper import Keeper
from ._link import Link
from ._request import Priority, request
from ._site import Site
from ._units import Span, parse_seconds
from .v1 import lease_pb2

_MAX_YIELDING = 300

# By PID, so that a forked child does not take its parent's lease for its own.
_held: dict[int, Lease] = {}


class Lease:
    """What `acquire` returns. It lasts until `release`, the end of its `with` block, or the end of the process."""

    def __init__(self, link: Link, patience: float, on_stop: Callable[[Lease], object] | None) -> None:
        self._link = link
        self._keeper = Keeper(link, patience, None if on_stop is None else lambda: on_stop(self))
        self._before: dict[str, str | None] = {}
        self._once = [True]

    @property
    def id(self) -> str:
        return self._link.id

    @property
    def devices(self) -> tuple[lease_pb2.LeaseDevice, ...]:
        """The cards, in CUDA's order, each with its `uuid`, its `index` in nvidia-smi and its `budget_mib`."""
        return tuple(self._link.devices)

    @property
    def mem_mib(self) -> int:
        """The budget on each GPU now; the smallest, if they differ."""
        return min(device.budget_mib for device in self._link.devices)

    @property
    def stop_reason(self) -> str | None:
        """None until the job is told to stop. Then "released", "time_limit", "preempted", "idle" or "overrun"."""
        reason = self._keeper.stopping
        if reason is None:
            return None
        known = reason in lease_pb2.EndReason.values()
        return lease_pb2.EndReason.Name(reason).removeprefix("END_REASON_").lower() if known else "unknown"

    def release(self) -> None:
        """Ends the lease and restores the environment. A second call does nothing, and nor does a forked child's.

        GPU memory that the process still holds counts as outside use from then on.
        """
        self._end(0)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None
        self._end(int(failed))

    def __repr__(self) -> str:
        cards = ", ".join(f"{device.budget_mib} MiB on GPU {device.index}" for device in self.devices)
        return f"<gpulease.Lease {self.id}: {cards if self._once else 'released'}>"

    def _begin(self, uuids: bool) -> None:
        try:
            with _forks.starting_grpc():
                self._keeper.start()
                grant = self._keeper.granted.result()
            variables = _environment.for_grant(self._link.site, self.id, grant, uuids)
            self._before = {name: os.environ.get(name) for name in variables}
            _environment.apply(variables)
        except BaseException:
            self._end(None)
            raise

    def _end(self, code: int | None) -> None:
        """`code` stands for an exit status, by which mem="auto" knows a run that succeeded."""
        if os.getpid() != self._link.process.pid:
            return
        # A lock could deadlock in a signal handler.
        try:
            self._once.pop()
        except IndexError:
            return
        try:
            self._keeper.finish(code)
        finally:
            _environment.apply(self._before)
            _held.pop(os.getpid(), None)


def acquire(
    mem: str = "all",
    *,
    gpus: int = 1,
    gpu_ids: int | str | Iterable[int | str] = (),
    model: str = "",
    name: str | None = None,
    project: str = "",
    priority: Priority = "normal",
    preemptible: bool = False,
    wait: Span | None = None,
    time: Span | None = None,
    grace: Span = "10s",
    uuids: bool = False,
    on_stop: Callable[[Lease], object] | None = None,
    socket: str | os.PathLike[str] | None = None,
) -> Lease:
    """Waits for a lease on this host for this process, and sets CUDA_VISIBLE_DEVICES. Call it before CUDA starts.

    The keywords are the flags of `gpulease acquire`, and `wait=0` is `--no-wait`. Only the watchdog holds the process
    to its budget: an allocation past it does not fail.

    When the lease is released from outside, is preempted or reaches its `time`, the process and its descendants get
    SIGTERM; or, with `on_stop`, that is called on a thread of its own. They get SIGKILL if the lease outlasts `grace`.

    Raises `NeverFits`, `NotGranted`, `CudaStarted`, `Conflict`, `Invalid` or `Unreachable`.
    """
    asked = request(
        mem,
        gpus=gpus,
        gpu_ids=gpu_ids,
        model=model,
        name=_process.name() if name is None else name,
        project=project,
        priority=priority,
        preemptible=preemptible,
        time=time,
        grace=grace,
    )
    if preemptible and parse_seconds(grace) > _MAX_YIELDING:
        raise Invalid("a preemptible lease may have a grace of 5m at most", "whoever displaces it waits for that long")
    patience = math.inf if wait is None else parse_seconds(wait)
    _forks.check_not_forked()
    if held := _held.get(os.getpid()):
        raise _conflict(held)
    if _process.has_started_cuda():
        raise CudaStarted(
            "CUDA has started in this process, so a lease can no longer choose its cards",
            "call gpulease.acquire() before anything uses CUDA, even torch.cuda.is_available(); in a notebook, restart "
            f"the kernel. `gpulease adopt {os.getpid()} --mem SIZE` leases the cards that it uses already",
        )
    _environment.limit(asked)
    lease = Lease(Link(Site(socket), asked, impatient=patience == 0), patience, on_stop)
    if (other := _held.setdefault(os.getpid(), lease)) is not lease:
        raise _conflict(other)
    lease._begin(uuids)
    return lease


def _conflict(held: Lease) -> Conflict:
    hint = f"release it first, or change its size with `gpulease resize {held.id} --mem SIZE`"
    return Conflict(f"this process has lease {held.id} already", hint)


@atexit.register
def _release_at_exit() -> None:
    if lease := _held.get(os.getpid()):
        lease._end(None)
