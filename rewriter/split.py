"""Stage 5: split a matched select into engine queries and the select that finishes them.

The engine groups by whatever the rest of the query reads, so the partial rows are the joined rows
with duplicates folded into a count. Evaluating what the engine cannot, joining tables back and
regrouping are then all the original query, run over those rows.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rewriter.aggregates import NoRule, Reaggregation
from rewriter.joins import denormalise
from rewriter.match import Match
from rewriter.needs import Answers, is_row_local
from rewriter.partials import PartialRows
from rewriter.refusal import unsupported
from rewriter.row_order import order_dependent
from rewriter.tree import (
    Aggregate,
    Expr,
    N,
    Node,
    Query,
    Ref,
    Select,
    WindowCall,
    above_grouping,
    aggregates,
    group_keys,
    rebuild,
    walk,
)


def split(select: Select, matches: Sequence[Match], answers: Answers) -> tuple[Select, list[PartialRows]]:
    found = aggregates(select)
    is_aggregation = bool(found or select.group_by or select.having)
    takes_any_rows = (select.tail.limit or select.tail.offset) and not select.tail.order_by and not is_aggregation
    if takes_any_rows:
        raise order_dependent()
    has_windows = any(isinstance(node, WindowCall) for node in walk(*above_grouping(select), subqueries=False))
    if is_aggregation or (select.distinct is not None and not has_windows):
        with suppress(NoRule):
            return _Splitter(select, matches, answers, grouped=True).split(is_aggregation)
    return _Splitter(select, matches, answers, grouped=False).split(is_aggregation)


class _Splitter:
    def __init__(self, select: Select, matches: Sequence[Match], answers: Answers, *, grouped: bool) -> None:
        self._select, self._joins, self._grouped = select, matches[-1].joins, grouped
        self._partials = [PartialRows(match, grouped=grouped) for match in matches]
        self._keys = list(group_keys(select.group_by))
        self._dependent_columns: dict[Expr, None] = {}
        self._reaggregation = Reaggregation(self._partials, answers, self.per_row)
        # With grouping sets, which key an expression is decides where it is NULL. Leave that to PostgreSQL.
        self._computes_keys = grouped and self._keys == list(select.group_by)

    def split(self, is_aggregation: bool) -> tuple[Select, list[PartialRows]]:
        below = self.per_row(Select((), *denormalise(self._joins), self._select.group_by))
        above = replace(self._select, source=None, where=(), group_by=())
        above = self.per_group(above) if is_aggregation else self.per_row(above)
        group_by = (*below.group_by, *self._dependent_columns)
        return replace(above, source=below.source, where=below.where, group_by=group_by), self._partials

    def per_row(self, node: N) -> N:
        return rebuild(node, self._as_key)

    def per_group(self, select: Select) -> Select:
        return rebuild(select, lambda node: None if node is select else self._as_group_value(node))

    def _as_key(self, node: Node) -> Expr | None:
        for rows in self._partials:
            # An expression over a padded row need not be NULL, but a padded key would be.
            computable = self._computes_keys and not rows.match.nullable
            wanted = isinstance(node, Ref) or (computable and isinstance(node, Expr) and is_row_local(node))
            if wanted and isinstance(node, Expr) and (value := rows.lower(node)):
                return rows.key(node, value)
        return None

    def _as_group_value(self, node: Node) -> Node | None:
        if isinstance(node, Expr) and node in self._keys:
            return self.per_row(node)
        if isinstance(node, Aggregate):
            return self._reaggregation.rewrite(node) if self._grouped else self.per_row(node)
        if isinstance(node, Query):  # Its aggregates are its own.
            return rebuild(node, self._as_grouped_column)
        return self._as_grouped_column(node)

    def _as_grouped_column(self, node: Node) -> Expr | None:
        """Grouping by a primary key covers its table's columns. Partial rows have no key, so add them."""
        if not isinstance(node, Ref):
            return None
        for rows in self._partials:
            if (role := rows.match.roles.role_of(node.relation)) is not None:
                column = self.per_row(node)
                if node not in self._keys:
                    key = rows.match.roles.scans[role].table.primary_key
                    if not key or not all(Ref(node.relation, name) in self._select.group_by for name in key):
                        raise unsupported("Spelling a GROUP BY expression in two ways")
                    self._dependent_columns[column] = None
                return column
        return None
