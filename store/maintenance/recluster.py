"""Restoring a wide table's order. Calls block.

The table is sorted into another while merges go on and log the facts that they affect. Those facts' rows
are then copied again, and the tables swap. Both hold the same rows, so no statement notices.
"""

from store.engine.sessions import Session, count
from store.maintenance.merge import delete_sql
from store.materialize.rollups import sort_rollups
from store.schema.join_sql import order_by
from store.schema.layout import Layout
from store.schema.mirror import same_row
from store.schema.version import CacheVersion

_LEAST_UNSORTED_ROWS = 50_000  # A few row groups, which cost little to scan.
_MOST_UNSORTED_SHARE, _MOST_WHILE_BUSY = 0.1, 0.5


def is_due(version: CacheVersion, is_busy: bool) -> bool:
    """Whether enough rows are out of order. The limit is higher during a burst of writes, to wait it out."""
    limit = max(_LEAST_UNSORTED_ROWS, (_MOST_WHILE_BUSY if is_busy else _MOST_UNSORTED_SHARE) * version.rows)
    return bool(version.layout.schema.cluster_by) and version.unsorted > limit


def start_log(layout: Layout, session: Session) -> str:
    keys = f"SELECT {', '.join(layout.identity)} FROM {layout.mirror(0).name} LIMIT 0"
    session.execute(f"CREATE OR REPLACE TABLE {layout.table}_log AS {keys}")
    return f"{layout.table}_log"


def sort(layout: Layout, session: Session) -> None:
    session.execute(f"CREATE OR REPLACE TABLE {layout.table}_sorted AS FROM {layout.table}{order_by(layout)}")


def swap(layout: Layout, session: Session) -> int:
    """Bring the sorted table up to date and swap it in. Returns how many rows are out of order again."""
    table = layout.table
    same_fact = same_row(table, "log", layout.identity)
    session.execute(delete_sql(f"{table}_sorted", f"{table}_log", layout.identity))
    unsorted = count(session, f"INSERT INTO {table}_sorted FROM {table} SEMI JOIN {table}_log log ON {same_fact}")
    session.execute(f"DROP TABLE {table}_log; DROP TABLE {table}; ALTER TABLE {table}_sorted RENAME TO {table}")
    sort_rollups(layout, session)
    return unsorted


def discard(layout: Layout, session: Session) -> None:
    session.execute(f"DROP TABLE IF EXISTS {layout.table}_log; DROP TABLE IF EXISTS {layout.table}_sorted")
