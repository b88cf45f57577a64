"""The threads that plan. A statement that stops waiting leaves its planning to go on, but only up to a hard bound."""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rewriter.refusal import Reason, Refusal

Result = TypeVar("Result")

MOST_SECONDS = 15
# Each holds the interpreter's lock in turn with the event loop. With two, one slow plan does not hold up all others.
_THREADS = 2
_MOST_WAITING = 64


class _Overdue(BaseException):
    """Raised in a thread that has planned for too long. Planning has no effects, so it can stop anywhere."""


class PlanningThreads:
    def __init__(self, most_seconds: float = MOST_SECONDS) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "planning")
        self._most_seconds = most_seconds
        self._jobs: set[_Job] = set()

    async def run(self, compute: Callable[[], Result]) -> Result:
        """Compute on a thread. Raises TimeoutError if that took too long, or a Refusal if too many are waiting."""
        if len(self._jobs) >= _THREADS + _MOST_WAITING:
            raise Refusal(Reason.ENGINE_BUSY, "Too many statements are waiting to be planned.")
        loop, job = asyncio.get_running_loop(), _Job()

        def bounded() -> Result:
            loop.call_soon_threadsafe(loop.call_later, self._most_seconds, job.stop)
            return job.run(compute)

        self._jobs.add(job)
        try:
            return await loop.run_in_executor(self._executor, bounded)
        finally:
            self._jobs.remove(job)
            job.stop()


class _Job:
    """One computation, which another thread can stop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None

    def run(self, compute: Callable[[], Result]) -> Result:
        try:
            try:
                self._thread = threading.get_ident()
                return compute()
            finally:
                with self._lock:
                    was_stopped, self._thread = self._thread is None, None
                    # One that came too late must not strike the next job. Clearing one that never came would
                    # leave CPython 3.11 looking for it at every call, in every thread.
                    if was_stopped:
                        _raise_in(threading.get_ident(), None)
        except _Overdue:
            raise TimeoutError from None

    def stop(self) -> None:
        with self._lock:
            if self._thread:
                _raise_in(self._thread, _Overdue)
                self._thread = None


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)
