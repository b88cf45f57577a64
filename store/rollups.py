"""An aggregate cache's roll-ups: one table for each grouping set, kept in step with its wide table. It blocks."""

from collections.abc import Sequence
from dataclasses import replace

from catalog.tables import quote_identifier
from rewriter.measures import ROW_COUNT
from rewriter.rollups import over_rollup, over_smallest
from rewriter.scalars import EngineQuery, Nested, Op, Scalar
from rewriter.wide_table import Rollup, measure_identity
from store.dialect import Relations, key_sql, nested_sql
from store.engine import Session, count
from store.layout import ROLLUP_ALIAS, Layout


def build_rollups(layout: Layout, session: Session) -> Layout:
    """Each from the smallest of those before it that will do."""
    built: list[Rollup] = []
    for query, rollup in zip(layout.rollup_queries, layout.wide.rollups, strict=True):
        order = [rollup.keys[key] for key in _sorted_by(layout, query)]
        ordered = f" ORDER BY {', '.join(map(key_sql, order))}" if order else ""
        select = _groups(over_smallest(query, built) or query, rollup, {})
        built.append(
            replace(rollup, rows=count(session, f"CREATE OR REPLACE TABLE {rollup.table} AS {select}{ordered}"))
        )
    return replace(layout, rollup_rows=tuple(rollup.rows for rollup in built)) if built else layout


def same_rollups(old: Layout, new: Layout) -> bool:
    """New values can change what the engine is able to compute, or in which types."""
    return old is new or _definitions(old) == _definitions(new)


def update_rollups(session: Session, layout: Layout, lost: str | None, gained: str) -> tuple[int, ...]:
    """After the wide table has lost and gained these tables' rows. Returns how many groups each roll-up has.

    A group that lost a row is computed again, as a minimum cannot be subtracted from. Gains are only added.
    """
    changed = f"(FROM {lost} UNION ALL FROM {gained})" if lost else gained
    done: list[Rollup] = []
    for query, rollup in zip(layout.rollup_queries, layout.wide.rollups, strict=True):
        touched = Nested("touched", EngineQuery(layout.table, (*query.keys, ROW_COUNT)))
        session.execute(f"CREATE OR REPLACE TEMP TABLE touched AS {nested_sql(touched, {layout.table: changed})}")
        own = over_rollup(query, rollup)
        if lost:
            source = over_smallest(query, done) or query
            rows = f"(FROM {source.table} SEMI JOIN touched ON {_is_touched(source.keys, touched)})"
        else:
            source, added = own, _groups(query, rollup, {layout.table: gained})
            rows = f"(FROM {rollup.table} SEMI JOIN touched ON {_is_touched(own.keys, touched)} UNION ALL {added})"
        session.execute(f"""
            CREATE OR REPLACE TEMP TABLE regrouped AS {_groups(source, rollup, {str(source.table): rows})};
            DELETE FROM {rollup.table} USING touched WHERE {_is_touched(own.keys, touched)};
            INSERT INTO {rollup.table} FROM regrouped""")
        done.append(replace(rollup, rows=count(session, f"SELECT count(*) FROM {rollup.table}")))
    return tuple(rollup.rows for rollup in done)


def _groups(query: EngineQuery, rollup: Rollup, relations: Relations) -> str:
    """The grand total of no rows is no group."""
    rows = rollup.measures[measure_identity(Op.COUNT, (), ())]
    return f"FROM {nested_sql(Nested(ROLLUP_ALIAS, query), relations)} WHERE {key_sql(rows)} > 0"


def _is_touched(keys: Sequence[Scalar], touched: Nested) -> str:
    tests = (
        f"{key_sql(key)} IS NOT DISTINCT FROM {quote_identifier(touched.column_name(n))}" for n, key in enumerate(keys)
    )
    return " AND ".join(tests) or "TRUE"


def _sorted_by(layout: Layout, query: EngineQuery) -> list[Scalar]:
    clustering: list[Scalar] = [layout.wide.stored[column] for column in layout.shape.cluster_by]
    return list(dict.fromkeys(key for key in (*clustering, *query.keys) if key in query.keys))


def _definitions(layout: Layout) -> list[str]:
    return [nested_sql(Nested(ROLLUP_ALIAS, query)) for query in layout.rollup_queries]
