"""Stage 3: what to ask PostgreSQL before planning. pgwide evaluates no SQL of its own.

Constants go to the client's session, so that `now()`, `'01/02/2024'` and `$1` mean what they mean
there. So do the types of summed expressions, which decide how a sum may be weighted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

from catalog.types import FLOAT8, TIMESTAMPTZ, Kind
from rewriter.tree import (
    FALSE,
    GROUPING_SYNTAX,
    NULL,
    TRUE,
    Aggregate,
    Cast,
    Construct,
    Expr,
    Join,
    JoinKind,
    Node,
    Number,
    Operator,
    Position,
    Quantified,
    Query,
    Ref,
    Relation,
    Scan,
    Select,
    String,
    Syntax,
    WindowCall,
    refs,
    walk,
)

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")


@dataclass(frozen=True, slots=True)
class Needs:
    constants: Select  # To be run, for binary results.
    types: Select  # To be described only.
    reads: tuple[Select, ...]  # To be run: they return nothing, but PostgreSQL checks privileges.


@dataclass(frozen=True, slots=True)
class Constant:
    type_oid: int
    data: bytes | None  # In binary format.


@dataclass(frozen=True, slots=True)
class Answers:
    constants: Mapping[Expr, Constant] = field(default_factory=dict)
    types: Mapping[Expr, int] = field(default_factory=dict)
    parameter_types: tuple[int, ...] = ()
    user_routines: bool = False  # A call may be to a function that is not built in.


def needs(query: Query) -> Needs:
    nodes = list(walk(query))
    scans = {node.id: node for node in nodes if isinstance(node, Scan)}
    constants = dict.fromkeys(expr for node in nodes for expr in _constant_operands(node))
    summed = dict.fromkeys(
        arg
        for node in nodes
        if isinstance(node, Aggregate) and node.call.name in ("sum", "avg")
        for arg in node.call.args
        if not isinstance(arg, Ref) and is_row_local(arg) and all(ref.relation in scans for ref in refs(arg))
    )
    tables: list[Relation] = [scans[id_] for id_ in sorted({ref.relation for ref in refs(*summed)})]
    source = reduce(lambda left, right: Join(JoinKind.INNER, left, right), tables) if tables else None
    # PostgreSQL does not check a subquery that it optimises away, and the engine would still run it.
    columns = sorted(refs(query), key=lambda ref: ref.name)
    nested = sum(isinstance(node, Select) for node in nodes) > 1
    reads = (Select(tuple(c for c in columns if c.relation == id_), scan, (FALSE,)) for id_, scan in scans.items())
    return Needs(Select(tuple(constants)), Select(tuple(summed), source), tuple(reads) if nested else ())


def is_row_local(expr: Node) -> bool:
    """Whether its value depends on nothing but the columns that it names."""
    return not any(
        isinstance(node, Query | Aggregate | WindowCall | Position)
        or (isinstance(node, Construct) and node.syntax in (Syntax.GROUPING, *GROUPING_SYNTAX))
        for node in walk(expr)
    )


def is_constant(expr: Node) -> bool:
    return not any(isinstance(node, Ref) for node in walk(expr)) and is_row_local(expr)


def as_compared(constant: Expr, other: Expr) -> Expr:
    """The constant, converted as PostgreSQL converts it to compare it with `other`."""
    if not isinstance(other, Ref) or other.type is None or other.type.kind is Kind.OPAQUE:
        return constant
    if isinstance(constant, String) and other.type.kind not in (Kind.TEXT, Kind.CHAR):
        constant = Cast(constant, other.type.name)
    common = {Kind.TIMESTAMPTZ: TIMESTAMPTZ, Kind.FLOAT: FLOAT8}.get(other.type.kind)
    return Cast(constant, common.name) if common else constant


def _constant_operands(node: Node) -> Iterator[Expr]:
    """The constants that the engine would need to evaluate this node, unless they are plain literals."""
    pairs: list[tuple[Expr, Expr]]
    match node:
        case Operator(name, (a, b)) if name in COMPARISONS:
            pairs = [(a, b), (b, a)]
        case Construct(Syntax.IS_DISTINCT | Syntax.IS_NOT_DISTINCT, (a, b)):
            pairs = [(a, b), (b, a)]
        case Construct(Syntax.IN | Syntax.NOT_IN, (value, *items)):
            pairs = [(item, value) for item in items]
        case Construct(Syntax.CASE_OF, (value, *items, default)):
            pairs = [(item, value) for item in items[::2]] + [(item, NULL) for item in (*items[1::2], default)]
        case Quantified(candidates=Expr() as array):
            pairs = [(array, NULL)]
        case Operator("+" | "-" | "*" | "/" | "%" | "~~" | "!~~", args) | Construct(
            Syntax.AND | Syntax.OR | Syntax.CASE | Syntax.COALESCE, args
        ):
            pairs = [(arg, NULL) for arg in args]
        case _:
            return
    if not is_constant(node):
        for operand, other in pairs:
            if is_constant(operand):
                asked = as_compared(operand, other)
                if not isinstance(asked, String | Number) and asked not in (NULL, TRUE, FALSE):
                    yield asked
