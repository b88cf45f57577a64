"""The manifest: which files make up each table. It is in the embedded engine, and switches with a cache's version.

A table is a base and the deltas since. A layer is never changed: one that spans another's numbers supersedes it. So
merges and compactions only insert, and never conflict.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import pyarrow
from pydantic import ConfigDict, TypeAdapter

from catalog.tables import quote_identifier
from store.backends.spark.arrow import type_sql
from store.backends.spark.location import Files
from store.engine.sessions import Session, count
from store.schema.digest import digest
from store.schema.mirror import select_list

NUMBER = "#delta"  # In a delta's files, the column with its number.
MOST_DELETES = 5_000_000  # Up to so many deletes are sent to every worker, and the base need not be shuffled.


@dataclass(frozen=True)
class Layer:
    """A table's base or one of its deltas. Its deletes are keys, which remove rows of earlier layers, never its own."""

    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    table: str
    first: int  # Zero for a base.
    last: int
    rows: Files | None
    deletes: Files | None = None
    order: tuple[str, ...] = ()  # The columns by which a base is sorted.

    @property
    def files(self) -> list[Files]:
        return [each for each in (self.rows, self.deletes) if each]

    def supersedes(self, other: "Layer") -> bool:
        return self is not other and self.first <= other.first and self.last >= other.last


_RECORD = TypeAdapter(Layer)

FileViews = Mapping[str, Sequence[Files]]  # By the name under which Spark reads them.


def create_manifest(session: Session) -> None:
    session.execute("""
        CREATE SCHEMA IF NOT EXISTS lake;
        CREATE SEQUENCE IF NOT EXISTS lake.numbers;
        CREATE TABLE IF NOT EXISTS lake.layers (
            name VARCHAR, first BIGINT, last BIGINT, json VARCHAR, PRIMARY KEY (name, first, last))""")


def next_number(session: Session) -> int:
    return count(session, "SELECT nextval('lake.numbers')")


def add_layer(session: Session, layer: Layer) -> None:
    record = _RECORD.dump_json(layer).decode()
    session.execute("INSERT INTO lake.layers VALUES (?, ?, ?, ?)", [layer.table, layer.first, layer.last, record])


def remove_layers(session: Session, layers: Iterable[Layer]) -> None:
    for each in layers:
        session.execute(
            "DELETE FROM lake.layers WHERE (name, first, last) = (?, ?, ?)", [each.table, each.first, each.last]
        )


def all_layers(session: Session) -> dict[str, list[Layer]]:
    """Each table's layers, oldest first, with the superseded ones."""
    tables: dict[str, list[Layer]] = {}
    for name, record in session.execute("SELECT name, json FROM lake.layers ORDER BY last, first").fetchall():
        tables.setdefault(name, []).append(_parsed(record))
    return tables


def layers_of(session: Session, table: str) -> list[Layer]:
    records = session.execute("SELECT json FROM lake.layers WHERE name = ? ORDER BY last", [table]).fetchall()
    return in_force([_parsed(record) for (record,) in records])


def in_force(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if not any(other.supersedes(layer) for other in layers)]


def view_name(files: Sequence[Files]) -> str:
    return f"view_{digest([each.directory for each in files])[:16]}"


def merged_sql(base: pyarrow.Schema, layers: Sequence[Layer]) -> tuple[str, FileViews]:
    """The rows that these layers of a table leave, as a relation with the columns of its base. For either engine."""
    columns = ", ".join(map(quote_identifier, base.names))
    bases = [each.rows for each in layers if each.rows and not each.first]
    added = [each.rows for each in layers if each.rows and each.first]
    deletes = [each.deletes for each in layers if each.deletes]
    parts = [f'SELECT {columns}, 0::BIGINT AS "{NUMBER}" FROM {view_name(bases)}'] * bool(bases)
    parts += [f'SELECT {columns}, "{NUMBER}" FROM {view_name(added)}'] * bool(added)
    if not parts:
        nulls = select_list({each.name: f"CAST(NULL AS {type_sql(each.type)})" for each in base})
        return f"(SELECT {nulls} WHERE FALSE)", {}
    source, hint = f"({' UNION ALL '.join(parts)}) held", ""
    if deletes:
        keys = [quote_identifier(name) for name in deletes[0].schema.names if name != NUMBER]
        tests = [*(f"held.{key} IS NOT DISTINCT FROM gone.{key}" for key in keys), f'held."{NUMBER}" < gone."{NUMBER}"']
        source += f" ANTI JOIN {view_name(deletes)} gone ON {' AND '.join(tests)}"
        hint = "/*+ BROADCAST(gone) */ " * (sum(each.rows for each in deletes) <= MOST_DELETES)
    return f"(SELECT {hint}{columns} FROM {source})", {
        view_name(each): each for each in (bases, added, deletes) if each
    }


@lru_cache(1024)
def _parsed(record: str) -> Layer:
    return _RECORD.validate_json(record)
