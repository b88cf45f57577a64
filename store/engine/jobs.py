"""Running an engine's work on threads. Cancelling a job interrupts it, and returns once it has stopped."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

import duckdb
import pyarrow

from store.engine.errors import EngineBusy, EngineError, OutOfMemory, Overflow

Result = TypeVar("Result")
_MOST_WAITING_QUERIES = 256
# The text of these may hold a row's values or a query's literals, which logs and SHOW CACHES must not.
_QUOTING = (
    duckdb.InvalidInputException,
    duckdb.DataError,
    duckdb.IntegrityError,
    duckdb.ParserException,
    duckdb.BinderException,
    pyarrow.ArrowInvalid,
)


class Handle(Protocol):
    """What a job works with: a session, or something around one."""

    def begin(self) -> object: ...

    def commit(self) -> object: ...

    def interrupt(self) -> None: ...


Held = TypeVar("Held", bound=Handle)


def in_transaction(work: Callable[[Held], Result]) -> Callable[[Held], Result]:
    def run(handle: Held) -> Result:
        handle.begin()
        result = work(handle)
        handle.commit()
        return result

    return run


class Job(Generic[Result]):
    """Work for one of the engine's threads. It starts at once, not when it is awaited."""

    def __init__(
        self,
        pool: ThreadPoolExecutor,
        connect: Callable[[], AbstractContextManager[Held]],
        work: Callable[[Held], Result],
        on_done: Callable[[], None] = lambda: None,
    ) -> None:
        self._running: Handle | None = None
        self._lock = threading.Lock()  # So that an interrupt cannot reach the connection's next job.
        self.started = threading.Event()
        self._task = pool.submit(self._run, connect, work)
        self._loop, self._ended = loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def end() -> None:
            ended.set()
            on_done()

        # A callback that named the job would make a cycle, which holds the result until the next collection.
        self._task.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(end))

    async def result(self) -> Result:
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            self.stop()
            await self._ended.wait()
            raise
        if self._task.cancelled():
            raise asyncio.CancelledError
        return self._task.result()

    def stop(self) -> None:
        if self._task.done() or self._task.cancel():
            return
        with self._lock:
            if self._running:
                self._running.interrupt()
        # An interrupt that comes before its statement starts is lost, so repeat it.
        self._loop.call_later(0.05, self.stop)

    def _run(
        self,
        connect: Callable[[], AbstractContextManager[Held]],
        work: Callable[[Held], Result],
    ) -> Result:
        try:
            with connect() as handle:
                self._running = handle
                self.started.set()
                try:
                    return work(handle)
                finally:
                    with self._lock:
                        self._running = None
        except duckdb.OutOfRangeException as error:
            raise Overflow from error
        except duckdb.OutOfMemoryException as error:
            raise OutOfMemory(str(error).partition("\n")[0]) from error
        except _QUOTING as error:
            raise EngineError(type(error).__name__) from error
        except (duckdb.Error, pyarrow.ArrowException, OSError) as error:
            raise EngineError(str(error).partition("\n")[0]) from error


class QueryPool(ThreadPoolExecutor):
    """Threads for clients' statements, of which only so many may wait: PostgreSQL answers the rest."""

    def __init__(self, threads: int, name: str) -> None:
        super().__init__(threads, name)
        self._spare = threads  # Below zero, it counts those that wait.

    @property
    def has_idle_thread(self) -> bool:
        return self._spare > 0

    def admit(self, connect: Callable[[], AbstractContextManager[Held]], work: Callable[[Held], Result]) -> Job[Result]:
        """Start a job. Raises EngineBusy if too many are waiting."""
        if -self._spare >= _MOST_WAITING_QUERIES:
            raise EngineBusy
        job = Job(self, connect, work, self._release)
        self._spare -= 1
        return job

    def _release(self) -> None:
        self._spare += 1
