"""The connection to Spark Connect. Its calls block, and can be stopped from another thread.

One Cluster owns the Spark session, under its lock, and all jobs share it. Each call runs in a thread of its own, while
the job's thread watches for a reason to stop it.

Nothing is lost with a session: the next call opens another, and tells it the settings and the files again.
"""

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

import grpc
import pyarrow
from pyspark.errors import PySparkException
from pyspark.logger import PySparkLogger
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.functions import count
from pyspark.sql.connect.observation import Observation
from pyspark.sql.connect.plan import SQL
from pyspark.sql.connect.session import SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from store.backends.spark.layers import FileViews
from store.backends.spark.location import DAMAGE, ROW_GROUP_BYTES, Damaged, Location
from store.engine.errors import EngineBusy, EngineError, EngineUnreachable, Overflow, ResultTooLarge

Result = TypeVar("Result")

log = logging.getLogger(__name__)

# The dialect's exactness rests on these, so none is left to the cluster's defaults.
_SETTINGS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.ansi.doubleQuotedIdentifiers": "true",
    "spark.sql.ansi.enforceReservedKeywords": "true",  # Or WHERE (x) could be an alias.
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.datetime.java8API.enabled": "true",
    "spark.sql.decimalOperations.allowPrecisionLoss": "false",
    "spark.sql.groupByOrdinal": "true",
    "spark.sql.orderByOrdinal": "false",
    "spark.sql.variable.substitute": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.writeLegacyFormat": "false",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "parquet.page.verify-checksum.enabled": "true",
    # And these save jobs.
    "spark.sql.limit.initialNumPartitions": "1000000",
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "500",
}
_FILE_ROWS = 10_000_000
_STALL_SECONDS, _RELEASE_SECONDS = 20, 2
_POLL_SECONDS, _INTERRUPT_SECONDS = 0.02, 0.25
_KEPT_VIEWS = 512
_SESSION_LOST = ("INVALID_HANDLE", "INVALID_CURSOR", "NO_ACTIVE_SESSION", "RESPONSE_ALREADY_RECEIVED")
_OVERFLOWS = ("ARITHMETIC_OVERFLOW", "NUMERIC_VALUE_OUT_OF_RANGE", "CAST_OVERFLOW")
_UNREADABLE = ("PATH_NOT_FOUND", "FAILED_READ_FILE")
_EXHAUSTION = re.compile(
    r"OutOfMemoryError|No space left on device|Permission denied|maxResultSize|ExecutorLostFailure"
)
_LOST_STATUSES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAUTHENTICATED)
_CALL: ContextVar["SparkCall"] = ContextVar("call")


class SparkCall:
    """What one job asks of the cluster. An impatient one gives up when no task of its own runs."""

    def __init__(self, cluster: "Cluster", *, is_patient: bool) -> None:
        self._cluster, self._is_patient = cluster, is_patient
        self._stopped = threading.Event()
        self.worked_at = 0.0

    def stop(self) -> None:
        self._stopped.set()

    def collect(self, select: str, views: FileViews, max_bytes: int) -> pyarrow.Table:
        def run(session: SparkSession) -> pyarrow.Table:
            tables, size = [], 0
            for part in session.client.to_table_as_iterator(SQL(select).to_proto(session.client), {}):
                if isinstance(part, pyarrow.Table):
                    tables.append(part)
                    if (size := size + part.nbytes) > max_bytes:
                        raise ResultTooLarge
            return pyarrow.concat_tables(tables)  # Even an empty result has a batch.

        return self._run(run, views)

    def write(self, select: str, views: FileViews, new_directory: Callable[[], str]) -> tuple[str, int]:
        """Write a select's rows, and return their directory and count.

        Each attempt has its own directory: a failed one may still be writing.
        """

        def run(session: SparkSession) -> tuple[str, int]:
            options = {"parquet.block.size": ROW_GROUP_BYTES, "maxRecordsPerFile": _FILE_ROWS}
            url = f"{self._cluster.location.url}/{(directory := new_directory())}"
            observed = DataFrame(SQL(select), session).observe(seen := Observation(), count("*").alias("rows"))
            observed.write.options(**options).parquet(url)
            return directory, seen.get.get("rows", 0)  # A plan that is known to be empty observes nothing.

        return self._run(run, views)

    def _run(self, work: Callable[[SparkSession], Result], views: FileViews) -> Result:
        cluster, tag, started = self._cluster, secrets.token_hex(8), time.monotonic()
        if cluster.problem and not self._is_patient:
            raise EngineUnreachable(cluster.problem)

        def perform() -> Result:
            _CALL.set(self)
            return cluster.perform(work, views, tag)

        outcome = _in_thread(perform)
        while not wait([outcome], _POLL_SECONDS).done:
            if reason := self._reason_to_stop(started):
                _in_thread(lambda: cluster.interrupt(tag, outcome))
                raise reason
        return outcome.result()

    def _reason_to_stop(self, started: float) -> Exception | None:
        if self._stopped.is_set():
            return EngineError("interrupted")
        if self._is_patient:
            return None
        if self._cluster.is_stalled(started):
            return EngineUnreachable(self._cluster.problem)
        # It is queued behind a build or a compaction.
        return EngineBusy() if time.monotonic() - max(started, self.worked_at) > _STALL_SECONDS + 1 else None


class Cluster:
    def __init__(self, url: str, location: Location) -> None:
        self._url, self.location = url, location
        self.name = url.partition("/;")[0]  # Its parameters may hold a token.
        self.problem: str | None = None  # Why Spark cannot be used. A probe that succeeds clears it.
        self._lock = threading.Lock()  # Guards the next two.
        self._session: SparkSession | None = None
        self._views: dict[str, None] = {}  # Those that the session knows, the last used last.
        self._worked_at = 0.0
        self._probe: Future[None] | None = None
        self._probing = threading.Lock()
        for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):  # They would log literals.
            PySparkLogger.getLogger(name).disabled = True

    def probe(self) -> "Future[None]":
        """Start or join a probe. It clears `problem` once a worker has run a task, or ends with an EngineError."""

        def run() -> None:
            self.perform(lambda session: session.range(1).collect(), {}, "probe")
            if self.problem:
                log.info("Spark at %s is answering again", self.name)
            self.problem, self._worked_at = None, time.monotonic()

        with self._probing:
            if self._probe is None or self._probe.done():
                self._probe = _in_thread(run)
            return self._probe

    def perform(self, work: Callable[[SparkSession], Result], views: FileViews, tag: str) -> Result:
        """Run work, and once more on a new session if the old one turns out to have expired or been lost."""
        try:
            return self._attempt(work, views, tag)
        except _SessionLost:
            try:
                return self._attempt(work, views, tag)
            except _SessionLost as lost:
                raise EngineUnreachable(self._note(f"cannot reach Spark at {self.name}: {lost}")) from lost

    def is_stalled(self, since: float) -> bool:
        """Whether Spark has run no task for too long, as with no free worker. A probe tells that from slow planning."""
        idle = time.monotonic() - max(since, self._worked_at)
        if idle > _STALL_SECONDS / 2:
            self.probe()
        if idle < _STALL_SECONDS:
            return False
        self._note(f"Spark at {self.name} has run no task for {_STALL_SECONDS} seconds")
        return True

    def interrupt(self, tag: str, outcome: "Future[Result]") -> None:
        """Interrupt an operation until it ends: an interrupt that comes before it starts is lost."""
        while not outcome.done():
            if session := self._session:
                with suppress(PySparkException, grpc.RpcError, ValueError):
                    session.interruptTag(tag)
            wait([outcome], _INTERRUPT_SECONDS)

    def close(self) -> None:
        if session := self._session:
            wait([_in_thread(session.client.release_session)], _RELEASE_SECONDS)
            session.client.close()

    def _attempt(self, work: Callable[[SparkSession], Result], views: FileViews, tag: str) -> Result:
        session = None
        try:
            session = self._connect()
            session.addTag(tag)  # For this thread.
            for name, files in views.items():
                if not self._knows(session, name):
                    urls = (url for each in files for url in self.location.urls(each))
                    session.read.schema(from_arrow_schema(files[0].schema)).parquet(*urls).createOrReplaceTempView(name)
                    self._learn(session, name)
            return work(session)
        except (PySparkException, grpc.RpcError, ValueError) as error:
            raise self._translated(error, session) from error

    def _connect(self) -> SparkSession:
        with self._lock:
            if self._session is None:
                session = _Session(self._url)
                session.client.set_retry_policies([DefaultPolicy(max_retries=1)])
                session.registerProgressHandler(self._on_progress)
                try:
                    for name, value in _SETTINGS.items():
                        session.conf.set(name, value)
                except BaseException:
                    session.client.close()
                    raise
                self._session, self._views = session, {}
            return self._session

    def _knows(self, session: SparkSession, view: str) -> bool:
        with self._lock:
            if is_known := session is self._session and view in self._views:
                self._views[view] = self._views.pop(view)
            return is_known

    def _learn(self, session: SparkSession, view: str) -> None:
        with self._lock:
            if self._session is None or self._session is not session:
                return
            self._views[view] = None
            forgotten = list(self._views)[:-_KEPT_VIEWS]
            for name in forgotten:
                del self._views[name]
        for name in forgotten:
            session.catalog.dropTempView(name)

    def _translated(self, error: Exception, session: SparkSession | None) -> Exception:
        """The engine error for one of Spark's. Its messages quote values, so only their codes are passed on."""
        code, status = _code(error), getattr(error, "getGrpcStatusCode", lambda: None)()
        if status in _LOST_STATUSES:
            code = status.name.lower().replace("_", " ")
        elif session and session is self._session and not code.startswith(_SESSION_LOST):
            if code.startswith(_OVERFLOWS):
                return Overflow()
            is_damage = code.startswith(_UNREADABLE) and DAMAGE.search(str(error))
            return Damaged(str(error)) if is_damage else EngineError(f"Spark failed: {code}")
        with self._lock:
            if session is self._session:
                self._session = None
        if session:
            _in_thread(session.client.close)
        return _SessionLost(code)

    def _on_progress(self, stages: Sequence[object], inflight_tasks: int, operation_id: str, done: bool) -> None:
        """Note that tasks are running. Spark calls this in the thread of the operation."""
        if inflight_tasks and not done:
            self._worked_at = time.monotonic()
            if call := _CALL.get(None):
                call.worked_at = self._worked_at

    def _note(self, problem: str) -> str:
        if not self.problem:
            log.warning("%s; statements go to PostgreSQL until it is back", problem)
        self.problem = problem
        return problem


class _Session(SparkSession):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do nothing.

        Spark's own finalizer closes the channel, which can block the thread that is collecting garbage.
        """


class _SessionLost(Exception):
    pass


def _code(error: Exception) -> str:
    condition = getattr(error, "getCondition", lambda: None)() or type(error).__name__
    return ", ".join([condition, *dict.fromkeys(_EXHAUSTION.findall(str(error)))])


def _in_thread(work: Callable[[], Result]) -> "Future[Result]":
    """Run work in a daemon thread, as a call to a server that hangs cannot be taken back."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="spark", daemon=True).start()
    return outcome
