"""Small relations as tables of the engine, so that it can do all of a select's joins.

PostgreSQL lists a series, a table that no cache holds, or a subselect with few rows that the engine cannot compute:

    SELECT day, count(DISTINCT buyer) FROM generate_series(...) day LEFT JOIN sale ON at >= day AND ... GROUP BY 1

has the engine make whole groups, which it could not below a join in the finish.
Near miss: in `sale, unnest(sale.tags)`, the function reads the facts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from catalog.types import BUILTIN, Kind, Type
from rewriter.ask_first.questions import MOST_ROWS, Answer, Questions, Rows, Use, gives_default_collation
from rewriter.logical.join_graph import Group, crossed
from rewriter.logical.nodes import Derived, Expr, FromItem, Operator, Partial, Ref, Scan, Select, Series
from rewriter.logical.row_order import hides_input_order
from rewriter.logical.trees import free_relations, is_row_local, position, refs, substitute, walk
from rewriter.lowering.expressions import Lowering
from rewriter.lowering.listed_rows import column_of, listed_input
from rewriter.lowering.relation import Input
from rewriter.lowering.session_inputs import COMPARISONS, as_compared
from rewriter.normalize.domains import conditions_on
from rewriter.physical.nodes import Value, found, require


@dataclass(frozen=True, slots=True)
class ListedTables:
    questions: Questions
    lowering: Lowering

    def take(self, items: Sequence[FromItem], group: Group, top: Group, select: Select) -> tuple[int, Input, Answer]:
        """Put a partial in the place of some of a group's items and of their own conditions. Raises Inexact."""
        source, ids = crossed(items), frozenset(item.id for item in items)
        local = conditions_on(source, tuple(group.conditions))
        require(not any(isinstance(x, Derived) and x.query.tail.order_by for x in items) or hides_input_order(select))
        require(local or not any(isinstance(item, Scan) and item.table.rows > MOST_ROWS for item in items))
        others = (each for part in top.groups() for each in part.conditions if part is not group or each not in local)
        read = refs(replace(select, source=None, where=()), *others)
        columns = sorted((each for each in read if each.relation in ids), key=lambda each: (each.relation, each.name))
        id_, below = next(self.questions.ids), [group, *(x for each in group.left_joined for x in each.groups())]
        compared = _compared([each for part in below for each in part.conditions if each not in local], ids)
        computed = {each: Ref(id_, position(n)) for n, each in enumerate(dict.fromkeys(compared.values()), 1)}
        question = Select((*columns, *computed), source, local)
        require(self.questions.can_ask(question, Use.TABLE))
        answer = found(self.questions.ask(question))
        is_default = gives_default_collation(
            substitute(question, self.questions.subqueries), self.lowering.session_inputs
        )

        def listed(rows: Rows) -> tuple[frozenset[Expr], Input]:
            held: dict[Expr, Sequence[Value]] = {}
            for at, column in enumerate((*columns, *computed.values())):
                type_ = _type_of(column, answer.types[at], is_default=is_default)
                if type_ and (values := column_of([row[at] for row in rows], type_, self.lowering)):
                    held[column] = values
            return frozenset(held), listed_input(id_, held, len(rows), self.lowering)

        held, table = found(answer.listed(listed))
        reading = {
            test: replace(test, args=tuple(computed[value] if free_relations(x) & ids else x for x in test.args))
            for test, value in compared.items()
            if computed[value] in held
        }
        group.inner = [*(item for item in group.inner if item not in items), Partial(id_)]
        group.conditions = [each for each in group.conditions if each not in local]
        for part in below:
            part.conditions = [substitute(each, reading) for each in part.conditions]
        return id_, replace(table, relations=ids | {id_}), answer


def only_in_postgres(group: Group) -> list[list[FromItem]]:
    """The group's tables and functions that no input stands for, each with the items that it reads."""
    items = [item for item in group.inner if isinstance(item, FromItem) and not isinstance(item, Partial)]
    parts = tied(items, [{item.id} for item in items if isinstance(item, Scan | Series) or free_relations(item)])
    return [part for part in parts if len(part) > 1 or not isinstance(part[0], Derived)]


def tied(items: Sequence[FromItem], sets: Sequence[set[int]]) -> list[list[FromItem]]:
    """The items in these sets of ids and those that they read, in the smallest parts that keep each set together."""
    parts: list[set[int]] = []
    for ids in map(set, sets):
        for item in reversed(items):
            ids |= free_relations(item) if item.id in ids else set()
        parts = [*(each for each in parts if not each & ids), ids.union(*(each for each in parts if each & ids))]
    return [[item for item in items if item.id in part] for part in parts]


def _compared(conditions: Sequence[Expr], ids: frozenset[int]) -> dict[Operator, Expr]:
    """The comparisons of other rows with an expression of these relations, which PostgreSQL can list with them."""
    compared: dict[Operator, Expr] = {}
    for test in walk(*filter(is_row_local, conditions)):
        if isinstance(test, Operator) and test.name in COMPARISONS:
            for own, other in (test.args, test.args[::-1]):
                mine, theirs = free_relations(own), free_relations(other)
                if mine and mine <= ids and theirs and not theirs & ids and not isinstance(own, Ref):
                    compared[test] = as_compared(own, other)
    return compared


def _type_of(column: Ref, oid: int, *, is_default: bool) -> Type | None:
    """A column's type. Only a declaration tells an enum, a length or a collation."""
    if column.type and column.type.oid == oid and column.type.kind in (Kind.TEXT, Kind.CHAR, Kind.ENUM):
        return column.type
    type_ = BUILTIN.get(oid)
    return type_ if type_ and (is_default or not type_.collation) else None
