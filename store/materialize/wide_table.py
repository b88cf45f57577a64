"""Building a wide table from mirrors. Calls block."""

from collections.abc import Collection
from dataclasses import replace

from catalog.types import JSONB, Kind
from rewriter.logical.nodes import Ref
from rewriter.matching.cache_schema import JoinStats
from rewriter.physical.documents import Path
from rewriter.physical.nodes import Op
from store.engine.dictionary import MAX_VALUE_LENGTH, MAX_VALUES, Dictionary
from store.engine.sessions import Session, count
from store.materialize.join_stats import count_join
from store.materialize.rollups import build_rollups
from store.schema.backend_session import BackendSession
from store.schema.join_sql import Joins
from store.schema.layout import Layout
from store.schema.shreds import LONGEST_SAMPLED, SAMPLED_DOCUMENTS, common_paths


def derive(layout: Layout, codable: Collection[Ref], txn: BackendSession) -> Layout:
    """Build or replace the wide table and roll-ups. Returns the layout with new dictionaries, statistics and counts."""
    found = {column: _dictionary(txn.session, layout, column) for column in layout.schema.columns if column in codable}
    layout = replace(layout, dictionaries={column: each for column, each in found.items() if each}, join_stats=())
    paths = {column: _paths(txn.session, layout, column) for column in layout.schema.columns if not found.get(column)}
    layout = replace(layout, shredded={column: each for column, each in paths.items() if each})
    joins = Joins(layout)
    join_stats = [count_join(txn, joins, index) for index in range(1, len(layout.schema.roles))]
    layout = replace(layout, join_stats=(JoinStats(), *join_stats))
    return build_rollups(replace(layout, rows=txn.create_wide(layout)), txn)


def _dictionary(session: Session, layout: Layout, column: Ref) -> Dictionary | None:
    mirror, value = layout.mirror(column.relation), layout.column_sql(column)
    physical = layout.source(column).physical
    is_text = not physical.form and physical.type.kind in (Kind.TEXT, Kind.CHAR, Kind.ENUM, Kind.OPAQUE)
    if not is_text or not 0 < mirror.distinct[column.name] <= MAX_VALUES:
        return None
    rows = f"FROM {mirror.name} r{column.relation} WHERE {value} IS NOT NULL"
    if count(session, f"SELECT max(length({value})) {rows}") > MAX_VALUE_LENGTH:
        return None
    clustering = [layout.column_sql(each) for each in layout.schema.cluster_by if each.relation == column.relation]
    order = ", ".join([*(f"min({each})" for each in clustering), value])
    values = session.execute(f"SELECT {value} {rows} GROUP BY {value} ORDER BY {order}").fetchall()
    dictionary = Dictionary(dictionary_name(layout, column), tuple(text for (text,) in values))
    session.execute(dictionary.definition)
    return dictionary


def _paths(session: Session, layout: Layout, column: Ref) -> tuple[Path, ...]:
    """The paths to shred a column by, going by a sample. Only the fact's own documents are shredded."""
    is_document = layout.source(column).physical.type.oid == JSONB.oid and column.relation == 0
    if not is_document or Op.JSONB_AT not in layout.dialect.CAPABILITIES.operations:
        return ()
    value, table = layout.column_sql(column), layout.mirror(0).name
    ((documents, size),) = session.execute(f"SELECT count({value}), avg(strlen({value})) FROM {table} r0").fetchall()
    if not documents or size > LONGEST_SAMPLED:  # Cutting them takes several copies of each.
        return ()
    one_in = documents // SAMPLED_DOCUMENTS + 1
    is_sampled = f"{layout.dialect.sample_sql(one_in)} AND strlen({value}) <= {LONGEST_SAMPLED}"
    rows = session.execute(f"SELECT {value} FROM {table} r0 WHERE {is_sampled}").fetchall()
    return common_paths([text for (text,) in rows])


def dictionary_name(layout: Layout, column: Ref) -> str:
    return f"{layout.table}_{layout.schema.columns.index(column)}"
