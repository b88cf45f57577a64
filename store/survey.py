"""What PostgreSQL is asked about a table's rows, other than the rows themselves. Each question is one scan."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from catalog.introspect import Connection
from catalog.tables import Column, Table, quote_identifier
from catalog.types import FLOAT4, Kind
from rewriter.scalars import Form


class Checksum(NamedTuple):
    """Of the row versions, not of their values: any write changes it, while VACUUM FREEZE does not."""

    rows: int
    hash: int


class Profile(NamedTuple):
    form: Form
    scale_varies: bool = False


async def checksum(connection: Connection, table: Table) -> Checksum:
    sql = f"SELECT count(*), coalesce(sum(hashtidextended(ctid, xmin::text::bigint)), 0) FROM {table.qualified_name}"
    ((rows, hash_),) = await connection.fetch(sql)
    return Checksum(rows, int(hash_))


async def profile(connection: Connection, table: Table, columns: Sequence[Column], max_digits: int) -> list[Profile]:
    """How to hold each column. One value that the engine's own type would alter keeps them all as text."""
    questions = [", ".join(f"{part}::text" for part in _questions(column)) for column in columns]
    if not any(questions):
        return [Profile(Form(column.type)) for column in columns]
    arrays = ", ".join(f"ARRAY[{question}]::text[]" for question in questions)
    (row,) = await connection.fetch(f"SELECT {arrays} FROM {table.qualified_name}")
    return [_profile(column, answers, max_digits) for column, answers in zip(columns, row, strict=True)]


def _questions(column: Column) -> list[str]:
    name = quote_identifier(column.name)
    match column.type.kind:
        case Kind.INTEGER:
            return [f"min({name})", f"max({name})"]
        case Kind.NUMERIC:
            return [f"min({name})", f"max({name})", f"min(scale({name}))", f"max(scale({name}))"]
        case Kind.FLOAT:
            # Odd: NaN, infinity, minus zero, subnormals, and values whose sum of squares could overflow.
            least = "1e-37" if column.type.oid == FLOAT4.oid else "1e-300"
            ordinary = f"CASE {name} WHEN 0 THEN {name}::text = '0' ELSE abs({name}) BETWEEN {least} AND 1e100 END"
            return [f"bool_and({ordinary})"]
        case Kind.DATE | Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return [f"bool_and({name} >= '0001-01-01' AND {name} < '10000-01-01' OR NOT isfinite({name}))"]
    return []


def _profile(column: Column, answers: list[str | None], max_digits: int) -> Profile:
    form = Form(column.type)
    as_text = Profile(replace(form, as_text=True))
    if column.type.kind not in (Kind.INTEGER, Kind.NUMERIC):
        return as_text if answers == ["false"] else Profile(form)
    least, greatest, *scales = (Decimal(answer or 0) for answer in answers)
    scale = int(max(scales, default=0))
    if not (least.is_finite() and greatest.is_finite()):
        return as_text
    if max(least.adjusted(), greatest.adjusted(), 0) + 1 + scale > max_digits:
        return as_text
    ratios = (end.as_integer_ratio() for end in (least, greatest))
    bound = max(abs(numerator) * 10**scale // denominator for numerator, denominator in ratios)
    return Profile(replace(form, scale=scale, bound=bound), scale_varies=len(set(scales)) > 1)
