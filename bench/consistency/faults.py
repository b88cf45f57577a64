"""Outages and damage. Each fault strikes while the clients are at work, and returns once its cause is gone."""

import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.consistency.rig import Rig
from bench.consistency.streams import CREATE_PUBLICATION, PUBLICATION
from bench.consistency.waiting import TIMEOUT_SECONDS, Abandoned
from bench.peers import Postgres

Fault = Callable[[Rig], None]

_SOME_COMMITS, _SOME_READS = 20, 10
_ROOM_FOR_THE_LOG = 32 << 10
_HEADER_BYTES = 12 << 10  # Of a DuckDB file. Damage beyond them is found only when a block is read.
_DAMAGE_STRIDE = 4 << 10


def killed_proxy(rig: Rig) -> None:
    with rig.proxy_down(killed=True):
        rig.wait_for_commits(_SOME_COMMITS)


def killed_worker(rig: Rig) -> None:
    """No outage is declared, so any error that a client sees fails the run."""
    _signal_worker(rig, rig.random.choice((signal.SIGKILL, signal.SIGABRT)))


def hung_worker(rig: Rig) -> None:
    """The supervisor must notice, and replace it."""
    _signal_worker(rig, signal.SIGSTOP)


def paused_worker(rig: Rig) -> None:
    """It wakes to find that the statements that it had have gone on without it."""
    os.kill(pid := rig.proxy.worker_pid, signal.SIGSTOP)
    try:
        rig.wait_for_reads(_SOME_READS)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def fast_restart(rig: Rig) -> None:
    with rig.server_down("fast", loses_commits=False):
        pass


def immediate_restart(rig: Rig) -> None:
    with rig.server_down("immediate", loses_commits=True):  # The asynchronous ones.
        pass


def restored_server(rig: Rig) -> None:
    _restore(rig, _back_up(rig))


def server_restored_behind_a_stopped_proxy(rig: Rig) -> None:
    """The new history outgrows the lost one, so that positions in the WAL do not give the restore away."""
    before = rig.score.commits
    backup = _back_up(rig)
    with rig.proxy_down(killed=False):
        lost = rig.score.commits - before
        _restore(rig, backup)
        rig.wait_for_commits(lost + _SOME_COMMITS)


def cut_stream(rig: Rig) -> None:
    with rig.administrator.connection() as postgres:
        _end_stream(rig, postgres)


def dropped_slot(rig: Rig) -> None:
    """A slot in use cannot be dropped. A temporary one goes with its stream."""
    with rig.administrator.connection() as postgres, _frozen_proxy(rig):
        name = _end_stream(rig, postgres)
        if rig.slot == "persistent":
            postgres.execute("SELECT pg_drop_replication_slot(%s)", (name,))


def dropped_publication(rig: Rig) -> None:
    """The DBA makes it again, but it never publishes the commits in between."""
    with rig.administrator.connection() as postgres:
        postgres.execute(f"DROP PUBLICATION {PUBLICATION}")
        rig.wait_for_commits(_SOME_COMMITS)
        postgres.execute(CREATE_PUBLICATION)


def full_disk(rig: Rig) -> None:
    """The limit is on the size of each file, and the proxy's log is one."""
    log, pid = rig.proxy.log_path, rig.proxy.worker_pid
    logged = log.stat().st_size
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (logged + _ROOM_FOR_THE_LOG, usual[1]))
    try:
        rig.wait_until(lambda: log.stat().st_size > logged, "the proxy to log that the disk is full")
        rig.wait_for_commits(_SOME_COMMITS)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)


def corrupt_files_in_use(rig: Rig) -> None:
    _corrupt_files(rig)


def corrupt_files_at_rest(rig: Rig) -> None:
    # With a temporary slot, a proxy that stops in good order has no reason to keep its files.
    with rig.proxy_down(killed=rig.slot == "temporary" or rig.random.random() < 0.5):
        _corrupt_files(rig)


OUTAGES: tuple[Fault, ...] = (
    killed_proxy,
    killed_worker,
    hung_worker,
    paused_worker,
    fast_restart,
    immediate_restart,
    restored_server,
    server_restored_behind_a_stopped_proxy,
    cut_stream,
    dropped_slot,
    corrupt_files_in_use,
    corrupt_files_at_rest,
    *([full_disk] if hasattr(resource, "prlimit") else []),  # Only Linux can limit another process's files.
)


def _signal_worker(rig: Rig, number: signal.Signals) -> None:
    os.kill(pid := rig.proxy.worker_pid, number)
    rig.wait_for_reads(_SOME_READS)
    rig.wait_until(lambda: rig.proxy.worker_pid != pid, "another worker")


def _back_up(rig: Rig) -> Path:
    """Take a cold copy, then let the caches take in commits that it lacks."""
    backup = rig.server.directory / "backup"
    with rig.server_down("fast", loses_commits=False):
        subprocess.run(["cp", "-Rp", rig.server.data_dir, backup], check=True)  # shutil would lose the owner.
    rig.wait_for_commits(_SOME_COMMITS)
    rig.wait_for_caches()
    return backup


def _restore(rig: Rig, backup: Path) -> None:
    with rig.server_down("fast", loses_commits=True):
        shutil.rmtree(rig.server.data_dir)
        backup.rename(rig.server.data_dir)


def _end_stream(rig: Rig, postgres: Postgres) -> str:
    """Terminate the walsender, and return the name of its slot."""
    slots = postgres.execute("SELECT slot_name, active_pid, plugin, temporary FROM pg_replication_slots").fetchall()
    match slots:
        case [(str(name), int(pid), rig.stream, temporary)] if temporary == (rig.slot == "temporary"):
            postgres.execute("SELECT pg_terminate_backend(%s, %s)", (pid, TIMEOUT_SECONDS * 1000))
            return name
    raise Abandoned(f"expected one active {rig.slot} {rig.stream} slot, but (name, pid, plugin, temporary) are {slots}")


@contextmanager
def _frozen_proxy(rig: Rig) -> Iterator[None]:
    """Keep it from taking its slot back."""
    os.killpg(rig.proxy.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(rig.proxy.pid, signal.SIGCONT)


def _corrupt_files(rig: Rig) -> None:
    """Damage the database, its log, or both. A log that is cut short still reads as a valid, earlier state."""
    paths = sorted(path for suffix in ("duckdb", "wal") for path in rig.data_dir.glob(f"pgwide-engine*/*.{suffix}"))
    if not paths:
        raise Abandoned("there is no cache file to corrupt")
    for path in rig.random.sample(paths, rig.random.randint(1, len(paths))):
        with suppress(FileNotFoundError), path.open("r+b") as file:  # A checkpoint removes the log.
            size = file.seek(0, os.SEEK_END)
            if rig.random.random() < 0.3:
                file.truncate(size // 2)
                continue
            start = rig.random.choice((0, _HEADER_BYTES)) if size > _HEADER_BYTES else 0
            noise = rig.random.randbytes(64)
            for offset in range(start, size, _DAMAGE_STRIDE):
                file.seek(offset)
                file.write(noise)
