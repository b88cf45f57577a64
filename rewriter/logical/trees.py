"""Walking, copying and inspecting logical trees, and building the few nodes that rewrites often need.

Each of these takes time in proportion to a statement's text at most, however often its shared CTEs are read. Each node
keeps a summary of what is below it, so most questions about a tree take no walk at all.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, reduce
from itertools import combinations, count
from operator import is_, or_
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args

from rewriter.logical.nodes import (
    GROUPING_SYNTAX,
    Aggregate,
    Call,
    Cast,
    Construct,
    Derived,
    Expr,
    FromItem,
    Join,
    Node,
    Number,
    Operator,
    Parameter,
    Partial,
    Position,
    Query,
    Ref,
    Relation,
    Scan,
    Select,
    SetCall,
    SortKey,
    String,
    Syntax,
    Token,
    Volatile,
    WindowCall,
)
from rewriter.logical.open_literals import OpenNumber, OpenString

N = TypeVar("N", bound=Node)
Edit = Callable[[Node], Node | None]
Kinds = type | UnionType | tuple[type, ...]  # As `isinstance` takes them.

# Most of any tree, so not looked into.
_LEAVES = frozenset((Ref, String, Number, OpenString, OpenNumber, Token, Parameter, Scan, Partial))
_OF_GROUPS = (Syntax.GROUPING, *GROUPING_SYNTAX)
_IS_OF_GROUPS, _IS_SHARED = 1, 2  # The other bits of a mask are those of classes.
_NONE: frozenset[Any] = frozenset()

# What each edit has made of each shared CTE, by id(), since the outermost `rebuild` began.
_rebuilt: ContextVar[dict[tuple[Edit, int], tuple[Query, Query]] | None] = ContextVar("rebuilt", default=None)
_bits: dict[type, int] = {}
_unused_bits = count(2)


class _Summary(NamedTuple):
    """What is asked again and again of a node and all below it. It is worked out once, from those of its children."""

    children: tuple[Node, ...]
    mask: int  # Of the kinds of nodes.
    size: int
    refs: frozenset[Ref]
    relations: frozenset[int]  # That it brings in.
    readings: int  # Of those, were each shared CTE run for each of its readers.


@cache
def _mask_for(kinds: Kinds) -> int:
    """The bits of which a tree has one if it has an instance of `kinds`."""
    classes = kinds if isinstance(kinds, tuple) else get_args(kinds) or (kinds,)
    return reduce(or_, (_bits.setdefault(each, 1 << next(_unused_bits)) for each in classes), 0)


@cache
def _mask_of(class_: type) -> int:
    return _mask_for(class_.__mro__)


def _summary(node: Node) -> _Summary:
    summary: _Summary | None = getattr(node, "_summary", None)
    if summary is not None:
        return summary
    below: list[Node] = []
    for name in () if type(node) in _LEAVES else node.__match_args__:
        if isinstance(value := getattr(node, name), Node):
            below.append(value)
        elif isinstance(value, tuple):
            below += value
    class_: type = type(node)
    mask, size, read, relations, readings = _mask_of(class_), 1, _NONE, _NONE, 0
    for child in below:
        _, its_mask, its_size, its_refs, its_relations, its_readings = _summary(child)
        mask, size = mask | its_mask, size + its_size
        if its_refs:
            read = read | its_refs if read else its_refs
        if its_relations:
            relations, readings = relations | its_relations if relations else its_relations, readings + its_readings
    if isinstance(node, Ref):
        read = frozenset([node])
    elif isinstance(node, Construct):
        mask |= _IS_OF_GROUPS * (node.syntax in _OF_GROUPS)
    elif isinstance(node, FromItem):
        relations, readings = relations | {node.id}, readings + 1
        if isinstance(node, Derived) and node.shared:
            mask, size = mask | _IS_SHARED, 1
    object.__setattr__(node, "_summary", summary := _Summary(tuple(below), mask, size, read, relations, readings))
    return summary


_NOT_ROW_LOCAL = _mask_for(Query | Aggregate | WindowCall | SetCall | Position | Volatile) | _IS_OF_GROUPS
_NOT_CONSTANT = _mask_for(Ref) | _NOT_ROW_LOCAL


def children(node: Node) -> tuple[Node, ...]:
    return _summary(node).children


def size_of(node: Node) -> int:
    """How many nodes a tree has when it is printed, without the queries of shared CTEs."""
    return _summary(node).size


def distinct_size_of(root: Node) -> int:
    """How many nodes a tree has if a part that was put in several places counts once."""
    seen, waiting = {id(root)}, [root]
    while waiting:
        below = {id(each): each for each in children(waiting.pop()) if id(each) not in seen}
        seen.update(below)
        waiting += below.values()
    return len(seen)


def copies_in(node: Node) -> int:
    """How many more relations a tree would have if each reader of a shared CTE had a copy of its own."""
    summary = _summary(node)
    return summary.readings - len(summary.relations)


def contains(kinds: Kinds, node: Node) -> bool:
    """Whether a node or one below it is an instance of `kinds`."""
    return bool(_summary(node).mask & _mask_for(kinds))


def walk(*roots: Node, subqueries: bool = True) -> Iterator[Node]:
    """Yield the roots and all nodes below them, parents first. A shared CTE's query comes under its first reader."""
    return _walk(roots, -1, subqueries=subqueries)


def nodes_of(kind: type[N], *roots: Node, subqueries: bool = True) -> Iterator[N]:
    """Those of the nodes that `walk` yields that are of one class. It looks only where there are some."""
    kinds: type = kind
    return (node for node in _walk(roots, _mask_for(kinds), subqueries=subqueries) if isinstance(node, kind))


def _walk(roots: Sequence[Node], wanted: int, *, subqueries: bool) -> Iterator[Node]:
    stack, seen = list(reversed(roots)), set[int]()
    while stack:
        node = stack.pop()
        summary = getattr(node, "_summary", None) or _summary(node)
        if not summary.mask & wanted:
            continue
        yield node
        if type(node) is Derived and node.shared:
            if id(node.query) in seen:
                continue
            seen.add(id(node.query))
        if below := summary.children:
            stack += below[::-1] if subqueries else [each for each in below[::-1] if not isinstance(each, Query)]


def rebuild(node: N, edit: Edit, only: Kinds | None = None) -> N:
    """A tree with the nodes that `edit` replaces, from the top down. Where it returns None, look deeper.

    If it replaces `only` some kinds of nodes, it is not offered the parts that have none. Parts that stay as they are
    are not copied, and a shared CTE's query is edited once for all its readers, even by an edit that rebuilds in turn.
    """
    return _rebuild(node, edit, only, _edited)


def rebuild_below(node: N, edit: Edit, only: Kinds | None = None) -> N:
    """A tree as `rebuild` makes it, but without offering its root to `edit`."""
    return _rebuild(node, edit, only, _edited_below)


def _rebuild(node: N, edit: Edit, only: Kinds | None, start: Callable[[Any, Edit, int], N]) -> N:
    wanted = -1 if only is None else _mask_for(only)
    if not _summary(node).mask & _IS_SHARED or _rebuilt.get() is not None:
        return start(node, edit, wanted)
    outside = _rebuilt.set({})
    try:
        return start(node, edit, wanted)
    finally:
        _rebuilt.reset(outside)


def _edited(node: Any, edit: Edit, wanted: int) -> Any:
    if wanted != -1 and not _summary(node).mask & wanted:
        return node
    return edit(node) or (node if type(node) in _LEAVES else _edited_below(node, edit, wanted))


def _edited_below(node: Any, edit: Edit, wanted: int) -> Any:
    if type(node) is Derived and node.shared and (done := _rebuilt.get()) is not None:
        if (key := (edit, id(node.query))) not in done:
            done[key] = node.query, _edited(node.query, edit, wanted)
        return node if done[key][1] is node.query else replace(node, query=done[key][1])
    fields, is_changed = [], False
    for name in node.__match_args__:
        value = old = getattr(node, name)
        if isinstance(old, Node):
            value = _edited(old, edit, wanted)
        elif old and type(old) is tuple:
            items = [_edited(each, edit, wanted) for each in old]
            value = old if all(map(is_, items, old)) else tuple(items)
        fields.append(value)
        is_changed = is_changed or value is not old
    return type(node)(*fields) if is_changed else node


def refs(*roots: Node) -> set[Ref]:
    return set().union(*[_summary(each).refs for each in roots])


def free_relations(*roots: Node) -> set[int]:
    """The relations that these nodes read without bringing them in themselves."""
    summaries = list(map(_summary, roots))
    read = {column.relation for each in summaries for column in each.refs}
    return read.difference(*[each.relations for each in summaries])


def conjuncts(predicates: Iterable[Expr]) -> tuple[Expr, ...]:
    """Split predicates at each AND, however nested."""
    flat: list[Expr] = []
    for predicate in predicates:
        is_and = isinstance(predicate, Construct) and predicate.syntax is Syntax.AND
        flat += conjuncts(predicate.args) if isinstance(predicate, Construct) and is_and else [predicate]
    return tuple(flat)


def group_keys(group_by: Iterable[Expr]) -> Iterator[Expr]:
    """The expressions of a GROUP BY, whichever grouping sets they are in."""
    for item in group_by:
        if isinstance(item, Construct) and item.syntax in GROUPING_SYNTAX:
            yield from group_keys(item.args)
        else:
            yield item


def sets_of(item: Expr) -> list[tuple[Expr, ...]]:
    """The grouping sets that one item of a GROUP BY stands for."""
    match item:
        case Construct(Syntax.GROUPING_SETS, args):
            return [keys for arg in args for keys in sets_of(arg)]
        case Construct(Syntax.ROLLUP, args):
            return [tuple(group_keys(args[:size])) for size in reversed(range(len(args) + 1))]
        case Construct(Syntax.CUBE, args):
            sizes = reversed(range(len(args) + 1))
            return [tuple(group_keys(chosen)) for size in sizes for chosen in combinations(args, size)]
    return [tuple(group_keys([item]))]


def above_grouping(select: Select) -> tuple[Node, ...]:
    """The clauses of a select that are evaluated once per group."""
    having = (select.having,) if select.having else ()
    return (*select.outputs, *having, *(select.distinct or ()), *select.tail.order_by)


def aggregates(select: Select) -> list[Aggregate]:
    return list(nodes_of(Aggregate, *above_grouping(select), subqueries=False))


def is_aggregation(select: Select) -> bool:
    return bool(select.group_by or select.having) or any(nodes_of(Aggregate, *above_grouping(select), subqueries=False))


def has_windows(select: Select) -> bool:
    return contains(WindowCall, select) and any(nodes_of(WindowCall, *above_grouping(select), subqueries=False))


def has_grouping_sets(select: Select) -> bool:
    return list(group_keys(select.group_by)) != list(select.group_by)


def is_plain(query: Query) -> bool:
    """Whether a query only joins, filters and computes, so that each of its rows stands alone."""
    if not isinstance(query, Select) or query.source is None or query.distinct is not None:
        return False
    return not (query.tail.limit or query.tail.offset or is_aggregation(query) or has_windows(query))


def leaves(relation: Relation | None) -> list[FromItem]:
    """The items of a FROM clause, without its joins."""
    if isinstance(relation, Join):
        return leaves(relation.left) + leaves(relation.right)
    return [relation] if isinstance(relation, FromItem) else []


def width_of(query: Query) -> int:
    return len(query.outputs) if isinstance(query, Select) else width_of(query.left)


def position(number: int) -> str:
    """The name of a column of anything but a table. Counts from 1."""
    return f"c{number}"


def substitute(node: N, replacements: Mapping[Any, Node]) -> N:
    kinds = tuple({type(each) for each in replacements})
    columns = frozenset(replacements) if kinds == (Ref,) else None

    def edit(each: Node) -> Node | None:
        if isinstance(each, kinds):
            return replacements.get(each)
        return each if columns and columns.isdisjoint(_summary(each).refs) else None

    return rebuild(node, edit, kinds)


def renumbered(tree: N, ids: Iterator[int]) -> N:
    """A tree with new ids for the relations that it brings in."""
    new = {item.id: next(ids) for item in nodes_of(FromItem, tree)}

    def edit(node: Node) -> Node | None:
        if isinstance(node, FromItem):
            return replace(rebuild_below(node, edit), id=new[node.id])
        return replace(node, relation=new[node.relation]) if isinstance(node, Ref) else None

    return rebuild(tree, edit)


def builtin(name: str, *args: Expr) -> Call:
    return Call(name, args, "pg_catalog")


def builtin_operator(name: str, left: Expr, right: Expr) -> Operator:
    return Operator(f"OPERATOR(pg_catalog.{name})", (left, right))


def numbering(partition_by: Iterable[Expr], order_by: Iterable[SortKey]) -> WindowCall:
    """A call of `row_number()` over this window."""
    return WindowCall(builtin("row_number"), False, None, tuple(partition_by), tuple(order_by), "", ())


def meant(key: Expr, select: Select) -> Expr:
    """The expression that a key of the select's ORDER BY or DISTINCT ON stands for."""
    return select.outputs[key.number - 1] if isinstance(key, Position) else key


def uncast(expr: Expr) -> Expr:
    return rebuild(expr, lambda node: uncast(node.arg) if isinstance(node, Cast) else None, Cast)


def is_row_local(expr: Node) -> bool:
    """Whether an expression's value depends on nothing but the columns that it names."""
    return not _summary(expr).mask & _NOT_ROW_LOCAL


def is_constant(expr: Node) -> bool:
    return not _summary(expr).mask & _NOT_CONSTANT
