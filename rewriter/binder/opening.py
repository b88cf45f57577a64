"""Which of a statement's literals are opened, so that its plan may serve other values of them.

An open literal equals no other, so it must stand where nothing turns on two expressions being alike.
Example: those that a WHERE, an ON or a HAVING compares with, the ends of a series, any date, and the last LIMIT.
So are those that an aggregate's CASE or FILTER compares with, if they are times or have been seen to vary.
Near miss: in `SELECT x > 5 ... GROUP BY x > 5` the two must stay the same, and in `data ->> 'kind' = 'a'` a cache may
have stored the path. Both stay as they are, and a statement with others there gets a plan of its own.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from catalog.types import TIMES
from rewriter.logical.nodes import (
    Aggregate,
    Call,
    Construct,
    Expr,
    Join,
    Literal,
    Node,
    Query,
    Select,
    Series,
    SetCall,
    SortKey,
    String,
    Syntax,
    Values,
    WindowCall,
)
from rewriter.logical.open_literals import OpenLiteral, OpenNumber, OpenString, literal_of
from rewriter.logical.trees import N, contains, group_keys, is_constant, rebuild, walk
from rewriter.logical.types import likely_type
from rewriter.lowering.varying import compared_in

_CONNECTIVES = (Syntax.AND, Syntax.OR, Syntax.NOT)
_DATE = re.compile(rb"'\d{4}-\d\d-\d\d")


class Literals(NamedTuple):
    """A statement's literals. The slot of each is its place among them."""

    written: Sequence[bytes]
    slots: Mapping[int, int]  # By where each starts in the text. Only those in plain quotes or digits are here.
    read: Callable[[int], bytes]  # Gives one as it is written, and ties the plan to it.
    varied: Set[int] = frozenset()  # The slots in which statements of this template have been seen to differ.


def opened(query: Query, literals: Literals) -> Query:
    """A tree whose literals have their slots, with those opened that may be."""
    nodes = list(walk(query))
    keys = {key for node in nodes for key in _keys(node)}
    if any(contains(Query, key) for each in nodes if isinstance(each, Select) for key in each.group_by):
        return query
    keys = {key for key in keys if _slots([key])}
    alike = [node for node in nodes if isinstance(node, Expr) and node in keys] if keys else []
    last = filter(None, (query.tail.limit, query.tail.offset))
    everywhere = _slots([query])
    varying = _slots([*last, *(part for node in nodes for part in _varying(node, literals.varied))])
    # The binder may have taken one literal for another that is spelled alike.
    merged = {literals.written[slot] for slot in literals.slots.values() if slot not in everywhere}
    fixed = _slots(alike).keys() | {slot for slot in everywhere if literals.written[slot] in merged}
    made: dict[int, OpenLiteral] = {}

    def edit(node: Node) -> Node | None:
        if not isinstance(node, Literal) or (slot := node.slot) is None:
            return None
        may_vary = varying[slot] == everywhere[slot] or _DATE.match(literals.written[slot])
        if slot in fixed or not may_vary or node != literal_of(literals.written[slot]):
            return None
        return made.setdefault(slot, (OpenString if isinstance(node, String) else OpenNumber)(slot, literals.read))

    return rebuild(query, edit, Literal)


def closed(tree: N, written: Sequence[bytes]) -> N:
    """A tree with these literals in the place of its open ones."""
    return rebuild(tree, lambda node: literal_of(written[node.slot]) if isinstance(node, OpenLiteral) else None)


def _slots(roots: Iterable[Node]) -> Counter[int]:
    return Counter(node.slot for node in walk(*roots) if isinstance(node, Literal) and node.slot is not None)


def _keys(node: Node) -> Iterable[Expr]:
    """The expressions that PostgreSQL may match with others by their spelling."""
    match node:
        case Select():
            return (*group_keys(node.group_by), *(node.distinct or ()))
        case SortKey(expr):
            return (expr,)
        case WindowCall():
            return node.partition_by
    return ()


def _varying(node: Node, varied: Set[int]) -> Iterator[Expr]:
    """The constants directly within a node that a dashboard may vary."""
    match node:
        case Select(outputs, where=where, having=having):
            yield from filter(_is_plain_constant, outputs)
            yield from _compared(where)
            yield from _compared(filter(None, [having]), partial(contains, Aggregate))
        case Join(on=on):
            yield from _compared(on)
        case Values(_, rows):
            yield from (cell for row in rows for cell in row.args if _is_plain_constant(cell))
        case Series(_, SetCall(Call(_, args)) | Call(_, args)):
            yield from filter(is_constant, args)
        case Aggregate(Call(_, args), filter=condition):
            cases = (each for each in args if isinstance(each, Construct) and each.syntax is Syntax.CASE)
            tests = [*filter(None, [condition]), *(test for each in cases for test in each.args[:-1:2])]
            times = set(map(id, _compared(tests, _is_time)))
            # Other tests in there seldom vary, and are often those of a roll-up, or repeated in another aggregate.
            yield from (each for each in _compared(tests) if id(each) in times or not varied.isdisjoint(_slots([each])))


def _compared(conditions: Iterable[Expr], is_wanted: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """The constants that conditions compare with, if their subject is wanted. A condition may also be one itself."""
    for condition in conditions:
        if is_constant(condition):
            yield condition
        elif isinstance(condition, Construct) and condition.syntax in _CONNECTIVES:
            yield from _compared(condition.args, is_wanted)
        elif found := compared_in(condition):
            yield from found.constants if is_wanted(found.subject) else ()


def _is_plain_constant(expr: Expr) -> bool:
    """Whether it is a constant, and the binder has not judged by a field's name how its values are spelled."""
    calls = (node.name for node in walk(expr) if isinstance(node, Call))
    return is_constant(expr) and {"extract", "date_part"}.isdisjoint(calls)


def _is_time(expr: Expr) -> bool:
    return (type_ := likely_type(expr)) is not None and type_.kind in TIMES
