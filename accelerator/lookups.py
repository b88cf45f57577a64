"""Answering an engine query's lookups: by PostgreSQL, or for a range of texts from the order that it gave earlier.

Under a deterministic collation no two texts tie. So if a bound is one of the values, as it is when a user has picked it
from a list, its place in their order says which values pass, and no round trip is needed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from accelerator.session.facts import whole_numbers
from accelerator.session.injected import InjectedSession
from catalog.types import TEXT, VARCHAR
from pgwire.frontend import Bind
from rewriter.logical.nodes import Expr, Parameter, String
from rewriter.logical.open_literals import OpenString, spliced, unquoted
from rewriter.lowering.lookup_sql import LookupResult, Texts, as_range, lookup_arrays, lookup_sql, order_sql
from rewriter.physical.nodes import LookupQuery
from rewriter.physical.parameters import Arguments

_MOST_ORDERS = 32


class _Order(NamedTuple):
    rows: list[list[int]]  # The position of each value but NULL, from the least, as a lookup would return it.
    places: dict[str | None, int]  # Of each value, among those.

    def passing(self, operator: str, bound: str) -> list[list[int]]:
        cut = self.places[bound] + (operator in (">", "<="))
        return self.rows[cut:] if operator in (">", ">=") else self.rows[:cut]


_orders: dict[Hashable, _Order] = {}  # By the type and the values. It belongs to the event loop.


class Lookups(NamedTuple):
    """What one statement brings to its lookups."""

    injected: InjectedSession
    arguments: Arguments
    types: tuple[int, ...]
    bind: Bind
    with_arrays: Callable[[Iterable[Sequence[str | None]]], Bind]

    def sql(self, lookup: LookupQuery) -> bytes:
        return spliced(lookup_sql(lookup, len(self.types)), self.arguments)

    async def results(self, domains: dict[LookupQuery, Texts]) -> dict[LookupQuery, LookupResult]:
        results, asked, sorting = {}, {}, {}
        for lookup, texts in domains.items():
            if (found := as_range(lookup)) and (bound := self._text(found[1])) is not None and bound in texts[0]:
                if order := _orders.get(key := (lookup.operands[0].physical.type, tuple(texts[0]))):
                    results[lookup] = LookupResult(texts, order.passing(found[0], bound))
                    continue
                if key not in sorting:
                    sql, arrays = order_sql(lookup, len(self.types)).encode(), lookup_arrays(lookup, texts)
                    sorting[key] = self.injected.next_batch.run(sql, self.types, self.with_arrays(arrays))
            values = self.with_arrays(lookup_arrays(lookup, texts))
            asked[lookup] = self.injected.next_batch.run(self.sql(lookup), self.types, values)
        if asked:
            await self.injected.send()
        for key, reply in sorting.items():
            if len(_orders) >= _MOST_ORDERS:
                del _orders[next(iter(_orders))]
            rows = whole_numbers(reply)
            _orders[key] = _Order(rows, {key[1][at]: place for place, (at,) in enumerate(rows)})
        return results | {lookup: LookupResult(domains[lookup], whole_numbers(each)) for lookup, each in asked.items()}

    def _text(self, bound: Expr) -> str | None:
        """The value of a bound that is a text, and brings no collation of its own."""
        match bound:
            case OpenString():
                return unquoted(self.arguments[bound.slot])
            case String(text):
                return text
            case Parameter(number) if self.types[number - 1] in (TEXT.oid, VARCHAR.oid):
                value = self.bind.values[number - 1]
                return None if value is None else value.decode(errors="surrogateescape")
        return None
