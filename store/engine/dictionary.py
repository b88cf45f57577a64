"""Text columns with few values, held as small integers.

The engine then groups and sorts integers, and a test of such a column becomes a range of codes, by
which whole row groups can be skipped. Codes follow the clustering: in a table clustered by region,
the cities of a region have adjacent codes, so a filter on a city skips the other regions too.
Values that arrive later take the next codes, so a stored code never changes its meaning.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, repeat

import pyarrow

from rewriter.logical.deparse import quote_literal
from rewriter.physical.nodes import COMPARE, OneOf, Op, Operation, Scalar, Stored, Value

MAX_VALUES = 5_000  # To begin with. Maintenance may double it.
MAX_VALUE_LENGTH = 200


@dataclass(frozen=True, eq=False)
class Dictionary:
    type_name: str  # Of an ENUM of the values, through which SQL codes and decodes them.
    values: tuple[str, ...]  # A value's code is its index.

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset(self.values)

    @cached_property
    def array(self) -> "pyarrow.StringArray":
        return pyarrow.array(self.values, pyarrow.string())

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.values)}

    def codes_of(self, texts: Iterable[object]) -> set[int]:
        return {self._codes[text] for text in texts if isinstance(text, str) and text in self._codes}

    @property
    def definition(self) -> str:
        return f"CREATE OR REPLACE TYPE {self.type_name} AS ENUM ({', '.join(map(quote_literal, self.values))})"

    def code_sql(self, text: str, *, is_joined_on: bool) -> str:
        """The code of a text. DuckDB applies a filter across a join's `=`, so it may meet texts that have none."""
        return f"enum_code({'TRY_' * is_joined_on}CAST({text} AS {self.type_name}))::USMALLINT"

    @property
    def values_sql(self) -> str:
        return f"enum_range(NULL::{self.type_name})"

    def text_sql(self, code: str) -> str:
        return f"{self.values_sql}[{code} + 1]"


@dataclass(frozen=True, slots=True)
class Coded(Stored):
    dictionary: Dictionary

    __hash__ = Stored.__hash__


def passing_codes(test: Scalar) -> tuple[Coded, set[int]] | None:
    """The codes for which the test is true, if it is false for all others and NULL for NULL."""
    match test:
        case OneOf(Coded() as column, texts) if None not in texts:
            return column, column.dictionary.codes_of(texts)
        case Operation(Op.IN | Op.EQUAL, (Coded() as column, *items)):
            wanted = {item.value if isinstance(item, Value) else None for item in items}
            return None if None in wanted else (column, column.dictionary.codes_of(wanted))
        case Operation(op, (Coded() as column, Value(str() as text))) if op in COMPARE:
            return column, set(compress(count(), map(COMPARE[op], column.dictionary.values, repeat(text))))
        case Operation(Op.AND | Op.OR as op, args):
            parts = [part for part in map(passing_codes, args) if part]
            if len(parts) == len(args) and len({column for column, _ in parts}) == 1:
                combine = set.intersection if op is Op.AND else set.union
                return parts[0][0], combine(*(codes for _, codes in parts))
    return None
