"""Stand-ins for the constants of a statement that only its own session can evaluate.

The advisor plans statements to learn which columns and buckets they need, and never runs those plans. So any value
of the right type will do for a parameter, or for a call of a user's function.
"""

from dataclasses import replace
from datetime import UTC, datetime

from catalog.types import (
    BUILTIN_BY_NAME,
    CIDR,
    FLOAT8,
    INET,
    INT8,
    INTERVAL,
    KNOWN_OPAQUE,
    NUMERIC,
    TIME,
    TIMES,
    UUID,
    Kind,
    Type,
)
from rewriter.logical.nodes import (
    Call,
    Cast,
    Construct,
    Expr,
    Node,
    Number,
    Operator,
    Parameter,
    Quantified,
    Query,
    Ref,
    String,
    Syntax,
    Tail,
    Token,
)
from rewriter.logical.trees import is_constant, rebuild, walk
from rewriter.logical.types import likely_type
from rewriter.lowering.session_inputs import COMPARISONS

# They read no table, file or setting but the time zone, and make nothing much longer than their arguments.
_HARMLESS = {*"+-*/%", "||", "now", "transaction_timestamp", "timezone", "date", "date_trunc", "date_bin", "date_part"}
_HARMLESS |= {"extract", "to_timestamp", "to_date", "make_date", "make_timestamp", "make_timestamptz", "make_interval"}
_HARMLESS |= {"lower", "upper", "floor", "ceil"}
_TEXTS = {UUID.oid: "0" * 32, INTERVAL.oid: "1 day", TIME.oid: "12:00", INET.oid: "10.0.0.0/8", CIDR.oid: "10.0.0.0/8"}
_FIRST_ARGUMENTS = {"date_trunc": "day", "timezone": "UTC", "date_bin": "1 day"}
_TYPES = BUILTIN_BY_NAME | KNOWN_OPAQUE
_SOME_ROWS = Number("100")


def is_harmless(constant: Node) -> bool:
    """Whether the service role may evaluate a constant, with pg_catalog alone on its search path.

    No user's code can run then: there is no user's function, operator or type, and so no domain's check either.
    """
    return all(map(_is_harmless_step, walk(constant)))


def with_stand_ins(query: Query) -> Query:
    return rebuild(query, _stood_in)


def guessed_type(summed: Expr) -> Type:
    """The type of an argument of `sum` or `avg`."""
    leaves = [node for node in walk(summed) if isinstance(node, Ref | Cast | Call | Number)]
    kinds = {type_.kind if (type_ := likely_type(each)) else None for each in leaves if not _is_whole(each)}
    return likely_type(summed) or (FLOAT8 if Kind.FLOAT in kinds else INT8 if kinds <= {Kind.INTEGER} else NUMERIC)


def _is_whole(node: Node) -> bool:
    return isinstance(node, Number) and node.text.isdigit()


def _is_harmless_step(node: Node) -> bool:
    match node:
        case Call(name, _, None | "pg_catalog") | Operator(name):
            return name in _HARMLESS
        case Cast(_, name):
            return name.startswith("pg_catalog.")
    return isinstance(node, String | Number | Token | Construct)


def _stood_in(node: Node) -> Node | None:
    match node:
        case Operator(name, (a, b)) if name in COMPARISONS and is_constant(a) != is_constant(b):
            return replace(node, args=(_beside(a, b), _beside(b, a)))
        case Construct(Syntax.IN | Syntax.NOT_IN, (value, *items)):
            return replace(node, args=(rebuild(value, _stood_in), *(_beside(item, value) for item in items)))
        case Quantified("=", "ANY", value, Expr() as array) if _is_unknown(array):
            return _stood_in(Operator("=", (value, array)))
        case Quantified("<>", "ALL", value, Expr() as array) if _is_unknown(array):
            return _stood_in(Operator("<>", (value, array)))
        case Cast(arg, name) if _is_unknown(arg):
            return Cast(String("{}") if name.endswith("[]") else _literal(_TYPES.get(name)), name)
        case Call(name, (first, *rest)) if name in _FIRST_ARGUMENTS and _is_unknown(first):
            return replace(node, args=(String(_FIRST_ARGUMENTS[name]), *(rebuild(each, _stood_in) for each in rest)))
        case Tail(_, limit, offset) if not all(isinstance(each, Number | None) for each in (limit, offset)):
            return rebuild(replace(node, limit=limit and _SOME_ROWS, offset=None), _stood_in)
        case Parameter():
            return _literal(None)
    return None


def _is_unknown(expr: Expr) -> bool:
    return is_constant(expr) and not is_harmless(expr)


def _beside(operand: Expr, other: Expr) -> Expr:
    """One side of a comparison. A constant that cannot be evaluated gives way to one of the other side's type."""
    return _literal(likely_type(other)) if _is_unknown(operand) else rebuild(operand, _stood_in)


def _literal(type_: Type | None) -> String:
    if type_ and type_.kind in TIMES:
        return String(datetime.now(UTC).date().isoformat())
    return String(_TEXTS.get(type_.oid if type_ else 0, "1"))
