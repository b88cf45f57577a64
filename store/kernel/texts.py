"""Between text and vectors. What is printed here is what DuckDB prints, and what is read may be PostgreSQL's too."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy
import pyarrow

from catalog.types import FLOAT4, Kind
from rewriter.physical import quantities
from rewriter.physical.calendar import POSTGRES_EPOCH, UNIX_EPOCH, unit_of
from rewriter.physical.nodes import Datum, PhysicalType
from store.kernel.vectors import INFINITY, Vector, clipped, family, vector_of

_INFINITIES = {"infinity": INFINITY, "-infinity": -INFINITY}
_MOMENTS = {Kind.DATE: "datetime64[D]", Kind.TIMESTAMP: "datetime64[us]"}
_FARTHEST = 1 << 61  # In microseconds, and past the year 9999.
_EXACT_IN_A_DOUBLE = 10**15


def unix_offset(physical: PhysicalType) -> int:
    """What makes a date or a timestamp count from 1970, as NumPy and Arrow do."""
    return (POSTGRES_EPOCH - UNIX_EPOCH) // unit_of(physical)


def constant(value: Datum, physical: PhysicalType) -> Vector:
    """The vector of a `Value`."""
    kind = family(physical)
    item: Any = value
    if value is None or kind is Kind.BOOLEAN:
        pass
    elif kind is Kind.TEXT:
        item = f"{value:f}" if isinstance(value, Decimal) else str(value)
    elif kind is Kind.FLOAT:
        item = float(numpy.float32(item) if physical.type.oid == FLOAT4.oid else item)
    elif isinstance(value, int):
        item = value * 10**physical.scale
    elif kind is Kind.INTEGER:
        item = math.floor(abs(Fraction(item)) * 10**physical.scale + Fraction(1, 2)) * (-1 if item < 0 else 1)
    else:
        item = INFINITY if item > 0 else -INFINITY
    return vector_of([item], kind)


def parsed(texts: Sequence[str | None], physical: PhysicalType) -> Vector:
    """The values of texts that fit this physical type."""
    if (kind := family(physical)) is Kind.TEXT:
        return vector_of(texts, kind)
    distinct = [text for text in set(texts) if text is not None]
    values: dict[str | None, Any] = dict(zip(distinct, _values(distinct, physical), strict=True))
    return vector_of(list(map(values.get, texts)), kind)


def printed(vector: Vector, physical: PhysicalType) -> tuple[str | None, ...]:
    if vector.codes is not None and len(vector.values) < len(vector.codes) and family(physical) is not Kind.TEXT:
        return tuple(numpy.array(printed(vector.dictionary, physical), object).take(vector.codes).tolist())
    vector = vector.flat()
    texts: list[Any] = _texts(vector, physical)
    for at in () if vector.nulls is None else vector.nulls.nonzero()[0].tolist():
        texts[at] = None
    return tuple(texts)


def _values(texts: list[str], physical: PhysicalType) -> list[Any]:
    if form := physical.form:
        return [quantities.parsed(text, form) for text in texts]
    match kind := family(physical):
        case Kind.BOOLEAN:
            return [text[0] == "t" for text in texts]
        case Kind.FLOAT if physical.type.oid == FLOAT4.oid:  # By way of a double, some would be rounded twice.
            return pyarrow.array(texts, pyarrow.string()).cast(pyarrow.float32()).to_pylist()
        case Kind.FLOAT:
            return list(map(float, texts))
        case Kind.INTEGER:
            parts = (text.partition(".") for text in texts)
            return [int(digits + places.ljust(physical.scale, "0")) for digits, _, places in parts]
    finite = ["2000-01-01" if text in _INFINITIES else text.removesuffix("+00") for text in texts]
    counts = numpy.array(finite, _MOMENTS[kind]).view(numpy.int64) - unix_offset(physical)
    return list(map(_INFINITIES.get, texts, counts.tolist()))


def _texts(vector: Vector, physical: PhysicalType) -> list[str]:
    if (kind := family(physical)) in _MOMENTS:
        return _moments(vector, physical)
    items: list[Any] = vector.values.tolist()
    if form := physical.form:
        return [quantities.printed(count, form) for count in items]
    match kind:
        case Kind.TEXT:
            return items
        case Kind.BOOLEAN:
            return ["true" if each else "false" for each in items]
        case Kind.FLOAT if physical.type.oid == FLOAT4.oid:
            return [repr(float(str(each))) for each in vector.values.astype(numpy.float32)]
        case Kind.INTEGER if physical.scale:
            return _decimals(items, physical.scale, vector.bound)
    return list(map(repr, items))


def _decimals(numbers: list[int], scale: int, bound: int) -> list[str]:
    unit = 10**scale
    if bound < _EXACT_IN_A_DOUBLE:
        template = f"%.{scale}f"
        return [template % (each / unit) for each in numbers]
    return [f"{'-' * (each < 0)}{abs(each) // unit}.{abs(each) % unit:0{scale}}" for each in numbers]


def _moments(vector: Vector, physical: PhysicalType) -> list[str]:
    kind, limit = family(physical), _FARTHEST // unit_of(physical)
    counts = clipped(vector, limit)
    texts: list[str] = numpy.datetime_as_string((counts + unix_offset(physical)).view(_MOMENTS[kind])).tolist()
    if kind is Kind.TIMESTAMP:
        zone = "+00" * (physical.kind is Kind.TIMESTAMPTZ)
        texts = [text.replace("T", " ").rstrip("0").rstrip(".") + zone for text in texts]
    for at in (abs(counts) == limit).nonzero()[0].tolist() if vector.bound > limit else ():
        texts[at] = "infinity" if counts[at] > 0 else "-infinity"
    return texts
