"""PostgreSQL is the oracle: what it means for a reply to be the same as its own.

Every byte must match, except what PostgreSQL itself leaves to the plan: the rounding of floats, the
order of rows that no ORDER BY fixes, and which rows are sent before an error.
"""

import math
import struct
from collections import defaultdict

FLOAT4, FLOAT8 = 700, 701
TOLERANCE = {FLOAT4: 1e-3, FLOAT8: 1e-9}  # Relative. sum(real) accumulates in single precision.
NEAR_ZERO = 1e-12
ROWS_SHOWN = 10


def assert_same(want, got, ordered=False):
    """`want` is PostgreSQL's reply and `got` the proxy's. With `ordered`, row order counts too."""
    __tracebackhide__ = True
    assert got.sqlstate == want.sqlstate, _contrast("errors", want.error, got.error)
    assert got.status == want.status, _contrast("transaction statuses", want.status, got.status)
    if want.error:
        return
    assert got.columns == want.columns, _contrast("columns", want.columns, got.columns)
    if got.rows != want.rows:
        missing, extra = _unpaired(want.rows, got.rows, want.columns)
        assert not missing and not extra, _contrast(
            f"rows ({len(missing)} of {len(want.rows)} missing, {len(extra)} extra)",
            missing[:ROWS_SHOWN],
            extra[:ROWS_SHOWN],
        )
        if ordered:
            for number, (wanted, row) in enumerate(zip(want.rows, got.rows, strict=True), 1):
                assert _same_row(wanted, row, want.columns), _contrast(f"order, at row {number}", wanted, row)
    assert got.tag == want.tag, _contrast("command tags", want.tag, got.tag)


def _contrast(what, want, got):
    return f"different {what}\n  PostgreSQL: {want}\n  proxy:      {got}"


def _unpaired(wanted, got, columns):
    """The rows of each side left over once equal rows are paired off."""

    def exact_part(row):
        return tuple(cell for cell, c in zip(row, columns, strict=True) if c.type_oid not in TOLERANCE)

    def float_part(row):
        floats = (_float(cell, c) for cell, c in zip(row, columns, strict=True) if c.type_oid in TOLERANCE)
        return [math.inf if math.isnan(value) else value for value in floats]

    # Sorting both sides puts a row's partner first in its bucket, or nearly so.
    candidates = defaultdict(list)
    for row in sorted(got, key=float_part):
        candidates[exact_part(row)].append(row)
    missing = []
    for row in sorted(wanted, key=float_part):
        bucket = candidates[exact_part(row)]
        partner = next((other for other in bucket if _same_row(row, other, columns)), None)
        if partner is None:
            missing.append(row)
        else:
            bucket.remove(partner)
    return missing, [row for bucket in candidates.values() for row in bucket]


def _same_row(wanted, got, columns):
    return all(_same_cell(*cells) for cells in zip(wanted, got, columns, strict=True))


def _same_cell(wanted, got, column):
    if wanted == got:
        return True
    if column.type_oid not in TOLERANCE:
        return False
    a, b = _float(wanted, column), _float(got, column)
    # One value spelled in two ways, such as 1 and 1.0, is not a matter of rounding.
    return a != b and math.isclose(a, b, rel_tol=TOLERANCE[column.type_oid], abs_tol=NEAR_ZERO)


def _float(cell, column):
    if cell is None:
        return math.nan  # Close to nothing.
    if column.format == 0:
        return float(cell)
    return struct.unpack("!f" if column.type_oid == FLOAT4 else "!d", cell)[0]
