"""Rows of constants as an engine query's input: a VALUES list, or rows that PostgreSQL has listed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from catalog.types import FLOAT8, INTEGER_MAX, TEXT, TIMES, Kind, Type
from rewriter.logical.nodes import Expr, Ref, String, Values
from rewriter.logical.trees import is_constant, position
from rewriter.lowering.constants import constant_value, listed_value
from rewriter.lowering.expressions import Lowering
from rewriter.lowering.relation import Input
from rewriter.lowering.session_inputs import Constant
from rewriter.physical import calendar, doubles
from rewriter.physical.datums import months_before
from rewriter.physical.nodes import BOOLEAN, COUNT, SCALE, Datum, Listed, PhysicalType, Scalar, Stored, Value, require
from rewriter.physical.type_rules import EXACT_NUMBERS, common_number


def listed_input(id_: int, columns: Mapping[Expr, Sequence[Value]], count: int, lowering: Lowering) -> Input:
    """An input with so many rows. All the values of a column have one physical type. For no rows, it has one NULL."""
    require(lowering.capabilities.takes_rows, "this engine takes no rows of constants")
    cells: dict[Stored, tuple[Datum, ...]] = {}

    def stored(values: Sequence[Datum], physical: PhysicalType) -> Stored:
        before = len(set(zip(*cells.values(), strict=True))) or 1  # Only what it adds counts towards the groups.
        distinct = len(set(zip(*cells.values(), values, strict=True))) // before - 1
        cells[column := Stored(f"v{id_}#{len(cells) + 1}", physical, distinct=distinct)] = tuple(values)
        return column

    known: dict[Expr, Scalar] = {}
    for expr, listed in columns.items():
        values, physical = [each.value for each in listed], listed[0].physical
        scales = [-int(each.as_tuple().exponent) if isinstance(each, Decimal) else physical.scale for each in values]
        if set(scales) != {physical.scale}:
            physical = replace(physical, shown_scale=stored(scales, SCALE))
        known[expr] = stored(values, physical)
    if not cells:
        stored([1] * max(count, 1), COUNT)
    table, kept = Listed(tuple(cells), tuple(cells.values())), () if count else (Value(False, BOOLEAN),)
    return Input(table, frozenset([id_]), replace(lowering, known=known.get, domain=None), kept)


def column_of(constants: Sequence[Constant], type_: Type, lowering: Lowering) -> list[Value] | None:
    """The values of a column, if the engine can hold them all. For none, it gives one NULL."""
    decoded = [listed_value(each, type_) for each in constants or [Constant(type_.oid, None)]]
    if len(values := list(filter(None, decoded))) < len(decoded):
        return None
    if type_.kind in (Kind.BOOLEAN, Kind.UUID, Kind.TEXT, Kind.CHAR, Kind.ENUM):
        physical = PhysicalType(type_)
        return [Value(each.value, physical) for each in values]
    column = _in_one_type(values)
    if not column or (physical := column[0].physical).digits > lowering.capabilities.decimal_digits:
        return None
    return [Value(each.value, roomy) for roomy in [_with_room(physical)] for each in column]


def values_input(values: Values, lowering: Lowering) -> Input:
    """A VALUES list of constants, less the columns that have anything but texts or integers in plain literals."""
    require(all(map(is_constant, values.rows)))
    columns: dict[Expr, Sequence[Value]] = {}
    for number, cells in enumerate(zip(*(row.args for row in values.rows), strict=True), 1):
        texts = [Value(each.value, PhysicalType(TEXT)) for each in cells if isinstance(each, String)]
        constants = (constant_value(each, lowering.session_inputs) for each in cells)
        integers = _in_one_type([each for each in constants if each and each.physical.kind is Kind.INTEGER])
        if len(listed := texts or integers or ()) == len(cells):
            columns[Ref(values.id, position(number))] = listed
    return listed_input(values.id, columns, len(values.rows), lowering)


def _in_one_type(values: Sequence[Value]) -> list[Value] | None:
    """Numbers or times of one kind, in a physical type that holds them all."""
    if not (physical_types := [each.physical for each in values]):
        return None
    if (kind := physical_types[0].kind) in EXACT_NUMBERS:
        physical = common_number(physical_types)
    elif kind in TIMES:
        physical = replace(physical_types[0], years=_years([each for each in values if each.value is not None]))
    elif physical_types[0].type.oid != FLOAT8.oid or (physical := doubles.either(physical_types)).has_minus_zero:
        return None
    return [Value(each.value, physical) for each in values]


def _with_room(physical: PhysicalType) -> PhysicalType:
    """A number's type with its bound rounded up after two digits, so that the next rows of a series fit it too."""
    if physical.kind not in EXACT_NUMBERS:
        return physical
    unit = 10 ** max(len(str(physical.bound)) - 2, 0)
    rounded = physical.bound // unit * unit + unit - 1
    return replace(physical, bound=max(min(rounded, INTEGER_MAX.get(physical.type.oid, rounded)), physical.bound))


def _years(times: Sequence[Value]) -> range | None:
    if not times or any(each.value in (math.inf, -math.inf) for each in times):
        return None
    days = [calendar.ordinal(each) * calendar.unit_of(each.physical) // calendar.DAY for each in times]
    return range(months_before(min(days)) // 12 + 1, months_before(max(days)) // 12 + 2)
