"""The supervisor: it starts the children, links each to the others, and replaces any that ends or hangs.

It has one thread and no event loop, so that it can fork at any time, and it handles no client's bytes.
"""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Self

from proxy.config.settings import StartupError
from proxy.processes.board import Board
from proxy.processes.child import RELAY, WORKER, Child, Job, Order

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_HUNG_TICKS = 20  # Ticks are counted, and not time, so that a machine that was suspended keeps its worker.
_STEADY_SECONDS = 60  # A child that lived this long is replaced at once.
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.25, 60  # A new worker may copy every cached table again.
_STOP_SECONDS = 50


@dataclass(slots=True, eq=False)
class Post:
    """A job that one child at a time is to be doing."""

    kind: str
    job: Job
    on_end: Callable[[], None]
    child: Child | None = None
    pause: float = 0  # Before its next child starts, if this one ends soon.
    due: float = 0


class Supervisor:
    """A context in which SIGTERM and SIGINT only set flags. Leaving it stops every child, the relays first."""

    def __init__(self, board: Board) -> None:
        self.is_stopping = self.is_interrupted = False
        self._board = board
        self._posts: list[Post] = []
        self._is_serving = False
        self._signals, self._signalled = socket.socketpair()
        self._next_tick, self._silent_ticks = 0.0, 0
        board.pids[0] = os.getpid()

    def __enter__(self) -> Self:
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_serving = False
        self._stop([post for post in self._posts if post.kind == RELAY])
        self._stop(self._posts)
        signal.set_wakeup_fd(-1)
        self._signals.close()
        self._signalled.close()

    def start(self, kind: str, job: Job, on_end: Callable[[], None] = lambda: None) -> str:
        """Start a child, and return its news once it is ready. Raises StartupError if it ends before that."""
        self._posts.append(post := Post(kind, job, on_end))
        child = self._fill(post)
        self._attend_until(lambda: child.is_ready or not post.child or self.is_stopping)
        if not post.child:
            raise StartupError(child.failure or f"the {kind} {child.ending}")
        return child.news or ""

    def announce(self) -> None:
        for post in self._posts:
            _announce(post)

    def serve(self) -> None:
        """Keep every post filled, until a signal says to stop."""
        self._is_serving = True
        self._attend_until(lambda: self.is_stopping)
        self._is_serving = False

    def drain(self, seconds: float) -> None:
        """Have the relays close each session as it falls idle, and wait until none is left."""
        self._board.begin_draining()
        log.info("draining for up to %g seconds", seconds)
        relays = [post for post in self._posts if post.kind == RELAY]
        for child in filter(None, (post.child for post in relays)):
            child.order(Order.DRAIN)

        def is_drained() -> bool:
            return all(done or not post.child for post, done in zip(relays, self._board.is_drained, strict=True))

        self._attend_until(lambda: self.is_interrupted or is_drained(), seconds, poll=_TICK_SECONDS / 10)

    def _on_signal(self, number: int, _: object) -> None:
        self.is_interrupted = self.is_stopping or number == signal.SIGINT
        self.is_stopping = True

    def _fill(self, post: Post) -> Child:
        child = Child(post.kind, post.job)
        for other in filter(None, (each.child for each in self._posts)):
            child.link_to(other)
        post.child = child
        self._board.pids[1 + self._posts.index(post)] = child.process.pid or 0
        return child

    def _vacate(self, post: Post, child: Child) -> None:
        child.close()
        post.child = None
        self._board.pids[1 + self._posts.index(post)] = 0
        post.on_end()
        if self._is_serving:
            pause = 0 if time.monotonic() - child.started > _STEADY_SECONDS else post.pause
            post.due, post.pause = time.monotonic() + pause, _longer(pause)
            level = logging.WARNING if child.failure else logging.ERROR
            log.log(level, "the %s %s: starting another in %g s", post.kind, child.ending, pause)

    def _stop(self, posts: list[Post]) -> None:
        for post in posts:
            if (child := post.child) and child.is_ready and not (post.kind == WORKER and self._silent_ticks > 1):
                child.order(Order.STOP)
            elif child:
                self._vacate(post, child)
        self._attend_until(lambda: not any(post.child for post in posts), _STOP_SECONDS, watches=False)
        for post in posts:
            if post.child:
                log.error("the %s did not stop within %d seconds, and is killed", post.kind, _STOP_SECONDS)
                self._vacate(post, post.child)

    def _attend_until(
        self,
        condition: Callable[[], bool],
        seconds: float = float("inf"),
        *,
        poll: float = _TICK_SECONDS,
        watches: bool = True,
    ) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            if self._is_serving:
                self._replace_the_due()
            if watches:
                self._check_the_worker()
            self._attend(poll)

    def _attend(self, seconds: float) -> None:
        """Wait for a signal, or for a child to speak or end."""
        running = [(post, post.child) for post in self._posts if post.child]
        controls, sentinels = [child.control for _, child in running], [child.process.sentinel for _, child in running]
        events = wait([self._signals, *controls, *sentinels], seconds)
        if self._signals in events:
            self._signals.recv(100)
        for post, child in running:
            if child.process.sentinel in events:
                child.process.join()
                self._vacate(post, child)
            elif child.control in events:
                child.read()
                if self._is_serving and child.is_ready:
                    _announce(post)

    def _replace_the_due(self) -> None:
        for post in self._posts:
            if not post.child and post.due <= time.monotonic():
                try:
                    self._fill(post)
                except OSError as error:  # There may be no memory to fork in.
                    post.due, post.pause = time.monotonic() + post.pause, _longer(post.pause)
                    log.error("could not start the %s: %s", post.kind, error.strerror)
                else:
                    self._board.count_restart()

    def _check_the_worker(self) -> None:
        if time.monotonic() < self._next_tick:
            return
        self._next_tick = time.monotonic() + _TICK_SECONDS
        worker = next((post.child for post in self._posts if post.kind == WORKER), None)
        is_silent = worker and worker.is_ready and self._board.silent_seconds > _TICK_SECONDS
        self._silent_ticks = self._silent_ticks + 1 if is_silent else 0
        if worker and self._silent_ticks == _HUNG_TICKS:
            log.error("the worker has hung for %.0f seconds, and is killed", self._board.silent_seconds)
            worker.process.kill()


def _announce(post: Post) -> None:
    if post.child:
        log.info("started the %s as process %s", post.kind, post.child.process.pid)


def _longer(pause: float) -> float:
    return min(max(2 * pause, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)
