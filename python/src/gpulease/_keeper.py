"""The thread that does for this process what `gpulease acquire` does for its command."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from . import _process, _wording
from ._admission import UNGUARDED, wait_in_line
from ._errors import Error, Unreachable
from ._link import Cue, Link
from ._request import set_size
from ._units import to_seconds
from ._voice import say
from .v1 import guard_pb2, lease_pb2
from .v1.host_pb2 import HoldRequest, HoldResponse

# How long `finish` waits for a server that is away. The thread goes on trying.
_CLOSE_TIMEOUT = 5


class Keeper:
    """All that touches the link runs on its thread, where no KeyboardInterrupt can cut a step short."""

    def __init__(self, link: Link, patience: float, on_stop: Callable[[], object] | None) -> None:
        self.link = link
        self.granted: Future[HoldResponse.Granted] = Future()
        self.stopping: lease_pb2.EndReason.ValueType | None = None
        self._on_stop = on_stop
        self._exit: lease_pb2.Exit | None = None
        # When the time limit runs out or, once the job is being stopped, when it is killed.
        self._deadline = math.inf
        self._thread = threading.Thread(target=self._run, args=[patience], name="gpulease", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self, code: int | None) -> None:
        """Withdraws the request or ends the lease, and waits until the next command would see that."""
        self._exit = None if code is None else lease_pb2.Exit(code=code)
        self.link.interrupt()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT)

    def _run(self, patience: float) -> None:
        try:
            self.granted.set_result(wait_in_line(self.link, patience))
        except Exception as error:
            self.granted.set_exception(error)
            self._close(HoldRequest.Finish(reason=lease_pb2.END_REASON_CANCELLED))
        else:
            self._keep()
            self._close(HoldRequest.Finish(reason=self.stopping or lease_pb2.END_REASON_EXITED, exit=self._exit))

    def _keep(self) -> None:
        link, away = self.link, False
        if link.request.HasField("time_limit"):
            self._deadline = link.started_at + to_seconds(link.request.time_limit)
        while (event := link.next(self._deadline)) is not Cue.RELEASE:
            if event is Cue.DEADLINE and self.stopping:
                _process.signal_all([*_process.descendants(), os.getpid()], signal.SIGKILL)
            elif event is Cue.DEADLINE:
                self._stop(lease_pb2.END_REASON_TIME_LIMIT)
            elif event is Cue.CONNECTED:
                link.send(UNGUARDED)
            elif isinstance(event, HoldResponse):
                away = False
                self._on_message(event)
            elif not away:
                away = True
                say("the server has gone away; the job runs on, and keeps its lease")

    def _on_message(self, message: HoldResponse) -> None:
        link, kind = self.link, message.WhichOneof("kind")
        if kind == "stop":
            # A colleague's server may place a job, but not stop one that has not agreed to it.
            agreed = message.stop == lease_pb2.END_REASON_PREEMPTED and link.request.preemptible
            if agreed or not link.site.is_colleagues:
                self._stop(message.stop or lease_pb2.END_REASON_RELEASED)
        elif kind == "budget":
            for device, budget in zip(link.devices, message.budget.budgets_mib):
                device.budget_mib = budget
            set_size(link.request, message.budget.size)
            limits = guard_pb2.Limits(revision=message.budget.revision, budgets_mib=message.budget.budgets_mib)
            link.send(HoldRequest(limits=limits))
        elif kind == "overuse":
            over = message.overuse
            used, allowed = _wording.size(over.used_mib), _wording.size(over.budget_mib)
            say(
                f"lease {link.id} uses {used} of GPU {over.index}, and its budget there is {allowed}",
                "" if over.harms else f"it is stopped if others need that memory; try `gpulease resize {link.id}`",
            )
        elif kind == "idle":
            left = to_seconds(message.idle)
            say(f"the job is not using its GPU while another waits, and will be stopped in {left:.0f}s unless it does")

    def _stop(self, reason: lease_pb2.EndReason.ValueType) -> None:
        if self.stopping:
            return
        grace = to_seconds(self.link.request.grace)
        self.stopping, self._deadline = reason, time.monotonic() + grace
        first = "on_stop" if self._on_stop else "TERM"
        say(f"{_wording.stop(reason)}; stopping this process ({first} now, KILL in {grace:g}s)")
        if self._on_stop:
            threading.Thread(target=self._on_stop, name="gpulease on_stop", daemon=True).start()
            return
        # A launcher should hear before its workers die, unless TERM ends it before it could tell them.
        own, below = [os.getpid()], _process.descendants()
        dies = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        _process.signal_all(below + own if dies else own + below, signal.SIGTERM)

    def _close(self, finish: HoldRequest.Finish) -> None:
        """A server that is away must be told on its return: it would find this process alive, and keep the lease."""
        link = self.link
        link.send(HoldRequest(finish=finish))
        while link.submitted:
            event = link.next()
            if event is Cue.CONNECTED:
                link.send(HoldRequest(finish=finish))
            elif isinstance(event, HoldResponse) and event.WhichOneof("kind") in ("closed", "refused"):
                break
            elif isinstance(event, Error) and not isinstance(event, Unreachable):
                break
        link.hang_up()
