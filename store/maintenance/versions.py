"""Making the next version of a cache, at the end of a merge. Calls block."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from rewriter.matching.cache_schema import JoinStats
from store.engine.sessions import Session
from store.materialize.rollups import build_rollups, same_rollups
from store.schema.backend_session import BackendSession
from store.schema.layout import Layout
from store.schema.version import CacheVersion

_ESTIMATE_DRIFT = 0.25


def next_version(
    txn: BackendSession,
    version: CacheVersion,
    layout: Layout,
    join_stats: tuple[JoinStats, ...],
    added: int,
    removed: int,
    regroup: Callable[[Layout], Mapping[str, int]],
) -> CacheVersion:
    """The version after the wide table has gained and lost so many rows. `regroup` updates and counts the roll-ups."""
    rows, groups = version.rows + added - removed, version.groups
    if join_stats != layout.join_stats or _has_drifted(layout.rows, rows):
        layout = replace(layout, join_stats=join_stats, rows=rows)
    if not same_rollups(version.layout, layout):
        groups = (layout := build_rollups(layout, txn)).rollup_rows
    elif layout.rollup_queries and (added or removed):
        groups = regroup(layout)
        if _has_drifted(sum(layout.rollup_rows.values()), sum(groups.values())):
            layout = replace(layout, rollup_rows=groups)
    else:
        txn.journal.note_unchanged(layout.rollup_queries)
    return renumbered(replace(version, layout=layout, rows=rows, groups=groups), txn.session)


def renumbered(version: CacheVersion, session: Session) -> CacheVersion:
    """Give the version the next number. Once this commits, a query that was meant for the old one fails to bind."""
    later = replace(version, number=(version.number or 0) + 1)
    session.execute(f"DROP TYPE IF EXISTS {version.version_type}; CREATE TYPE {later.version_type} AS BOOLEAN")
    return later


def _has_drifted(estimate: int, rows: int) -> bool:
    return abs(rows - estimate) > _ESTIMATE_DRIFT * estimate
