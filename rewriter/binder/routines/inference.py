"""The types that PostgreSQL gives to a bound query's expressions, and so the overloads that its calls may mean.

A type is an OID, or None where it cannot be told. That is always allowed, and only leaves more overloads possible.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from catalog.routines import Overload
from catalog.types import BOOL, DATE, INT4, INT8, INTEGER_MAX, NUMERIC, TEXT, TIMESTAMP, TIMESTAMPTZ, Type
from rewriter.binder.routines.overloads import UNTYPED, Candidate, Overloads, Types
from rewriter.logical.nodes import (
    Aggregate,
    Call,
    Cast,
    Collate,
    Construct,
    Derived,
    Expr,
    FromItem,
    Named,
    Node,
    Number,
    Operator,
    Parameter,
    Projection,
    Quantified,
    Ref,
    Select,
    Series,
    SetCall,
    SetOperation,
    String,
    Subquery,
    Syntax,
    Token,
    Values,
    Variadic,
    WindowCall,
)
from rewriter.logical.trees import children, is_constant, nodes_of

_TOKENS = {"NULL": UNTYPED, "TRUE": BOOL.oid, "FALSE": BOOL.oid, "CURRENT_DATE": DATE.oid}
_TOKENS |= {"CURRENT_TIMESTAMP": TIMESTAMPTZ.oid, "LOCALTIMESTAMP": TIMESTAMP.oid}
_QUALIFIED = re.compile(r'OPERATOR\("?(.*?)"?\.([^.]+)\)')
_TYPE_NAME = re.compile(r"(.*?)(?:\([-\d, ]*\))?((?:\[\])*)")
DEFAULT_COLLATION = 100

AnyCall = Call | Aggregate | WindowCall


def number_type(number: Number) -> Type:
    """A literal's type, which depends on its size."""
    digits = number.text.removeprefix("-")
    size = int(digits) - (digits != number.text) if digits.isdigit() and len(digits.lstrip("0")) < 20 else None
    return next((each for each in (INT4, INT8) if size is not None and size <= INTEGER_MAX[each.oid]), NUMERIC)


def split_operator(name: str) -> tuple[str | None, str]:
    """The schema and the name in an `Operator`'s spelling."""
    qualified = _QUALIFIED.fullmatch(name)
    return (qualified[1].replace('""', '"'), qualified[2]) if qualified else (None, name)


class Inference:
    """Types for the expressions in one tree, and for others that read the same relations."""

    def __init__(
        self, overloads: Overloads, root: Node, parameters: Sequence[int | None], type_names: Mapping[str, int] = {}
    ) -> None:
        self._overloads, self._parameters, self._type_names = overloads, parameters, type_names
        self._relations = {node.id: node for node in nodes_of(FromItem, root)}
        self._known: dict[int, tuple[Node, int | None]] = {}  # By id(), as equal nodes may differ in type.
        self._are_default: dict[int, tuple[Node, bool]] = {}

    def type_of(self, node: Node) -> int | None:
        if id(node) not in self._known:
            self._known[id(node)] = node, self._derive(node)
        return self._known[id(node)][1]

    def routines(self, node: Node) -> list[Overload]:
        """Every function or operator that a node may call. A built-in operator is listed only beside a user's."""
        if isinstance(node, AnyCall):
            call = node if isinstance(node, Call) else node.call
            visible = self._overloads.visible(call.name, call.schema)
            chosen = [self.functions(node)] if any(each.user_defined for each in visible) else [[]]
        elif spelled := operator_of(node):
            schema, name = split_operator(spelled)
            visible = self._overloads.visible(name, schema, is_operator=True)
            chosen = [self.operators(spelled, given) for given in self.operands(node)] if visible else []
        else:
            return []
        return [overload for some in chosen for overload in [each.overload for each in some] or visible]

    def functions(self, node: AnyCall) -> list[Candidate]:
        """The functions that a call may mean. None at all if it may be a cast, or is beyond these rules."""
        call = node if isinstance(node, Call) else node.call
        if any(isinstance(each, Variadic) for each in call.args):
            return []
        sorted_by = [key.expr for key in node.order_by] if isinstance(node, Aggregate) and node.within_group else []
        given = [self.type_of(each) for each in (*call.args, *sorted_by)]
        names = [each.name for each in call.args if isinstance(each, Named)]
        return self._overloads.choose(call.name, call.schema, given, names)

    def operators(self, spelled: str, given: Types) -> list[Candidate]:
        schema, name = split_operator(spelled)
        return self._overloads.choose(name, schema, given, is_operator=True)

    def operands(self, node: Node) -> Iterator[Types]:
        """The operands' types each time that a node looks up the operator which `operator_of` names."""
        match node:
            case Operator(_, args) | Construct(Syntax.IS_DISTINCT | Syntax.IS_NOT_DISTINCT | Syntax.NULLIF, args):
                yield [self.type_of(each) for each in args]
            case Quantified(_, _, value, candidates):
                yield self.type_of(value), self._candidate_type(candidates)
            case Construct(Syntax.IN | Syntax.NOT_IN, (value, *items)):
                listed = [self.type_of(each) for each in (value, *items)]
                is_array = all(map(is_constant, items))  # Otherwise some of them may be one.
                yield from ((listed[0], each) for each in {*listed[1:], self._common(listed) if is_array else None})
            case Construct(Syntax.CASE_OF, (subject, *rest)):
                yield from ((self._common([self.type_of(subject)]), self.type_of(each)) for each in rest[:-1:2])

    def has_default_collation(self, node: Node) -> bool:
        """Whether an expression is sure to have the database's collation, or none."""
        if id(node) not in self._are_default:
            self._are_default[id(node)] = node, self._derive_collation(node)
        return self._are_default[id(node)][1]

    def _derive_collation(self, node: Node) -> bool:
        if not (facts := self._overloads.routines.types.get(self.type_of(node) or 0)):
            return False
        if facts.collation != DEFAULT_COLLATION:
            return not facts.collation
        match node:
            case Ref(type=Type(collation=collation)):
                return collation is None or collation.name is None
            case Ref():
                return all(map(self.has_default_collation, self._sources(node)))  # It has a type, so there are some.
            case Aggregate(call, order_by=keys):
                return all(map(self.has_default_collation, (*call.args, *(key.expr for key in keys))))
            case WindowCall(call):
                return all(map(self.has_default_collation, call.args))
        return not isinstance(node, Collate) and all(map(self.has_default_collation, children(node)))

    def _derive(self, node: Node) -> int | None:
        match node:
            case Ref(type=Type() as type_):
                return type_.domain or type_.oid
            case Ref():
                return self._column_type(node)
            case String():
                return UNTYPED
            case Number():
                return number_type(node).oid
            case Token(sql):
                return _TOKENS.get(sql)
            case Parameter(number) if number <= len(self._parameters):
                return self._parameters[number - 1]
            case Cast(_, name):
                return self._named_type(name)
            case Named(_, arg) | SetCall(arg):
                return self.type_of(arg)
            case Collate(arg) if self.type_of(arg) != UNTYPED:
                return self.type_of(arg)
            case Operator(name, args):
                return self._result(self.operators(name, [self.type_of(each) for each in args]))
            case Call() | Aggregate() | WindowCall():
                return self._result(self.functions(node))
            case Quantified() | Subquery("EXISTS"):
                return BOOL.oid
            case Subquery("", Select((output,))):
                return self._common([self.type_of(output)])
            case Construct():
                return self._construct_type(node)
        return None

    def _construct_type(self, node: Construct) -> int | None:
        match node.syntax, node.args:
            case Syntax.CASE, (*pairs, default):
                return self._common([self.type_of(each) for each in (default, *pairs[1::2])])
            case Syntax.CASE_OF, (_, *pairs, default):
                return self._common([self.type_of(each) for each in (default, *pairs[1::2])])
            case Syntax.COALESCE | Syntax.GREATEST | Syntax.LEAST, args:
                return self._common([self.type_of(each) for each in args])
            case Syntax.NULLIF, args:  # It has the type that `=` takes.
                taken = {each.types[0] for each in self.operators("=", [self.type_of(each) for each in args])}
                return self._only(taken)
            case Syntax.GROUPING, _:
                return INT4.oid
        return BOOL.oid if node.syntax.name.startswith(("AND", "OR", "NOT", "IN", "IS_")) else None

    def _named_type(self, spelled: str) -> int | None:
        name, brackets = match.groups() if (match := _TYPE_NAME.fullmatch(spelled)) else (spelled, "")
        oid = self._overloads.type_names.get(name) or self._type_names.get(name)
        facts = self._overloads.routines.types.get(oid or 0)
        return (facts and facts.array) or None if brackets else oid

    def _sources(self, column: Ref) -> list[Expr]:
        """The expressions that a column of anything but a table is made of. Empty if they cannot be told."""
        at = int(column.name[1:]) - 1 if column.name[1:].isdigit() else -1
        match self._relations.get(column.relation):
            case Derived(_, query):
                arms = _arms(query)
                return [arm.outputs[at] for arm in arms if arm] if all(arms) else []
            case Values(_, rows):
                return [row.args[at] for row in rows]
            case Series(_, SetCall(call), 1):
                return [call]
            case Series(_, Projection(outputs)):
                return [outputs[at]]
        return []

    def _column_type(self, column: Ref) -> int | None:
        """Arms that differ are left untold, as a set operation finds a common type for two at a time."""
        types = {self._common([self.type_of(each)]) for each in self._sources(column)}
        return types.pop() if len(types) == 1 else None

    def _candidate_type(self, candidates: Node) -> int | None:
        if isinstance(candidates, Select):
            return self.type_of(Subquery("", candidates))
        if (array := self.type_of(candidates)) in (None, UNTYPED):
            return array
        facts = self._overloads.routines.types.get(self._overloads.base(array or 0))
        return (facts and facts.element) or None

    def _result(self, candidates: Sequence[Candidate]) -> int | None:
        return self._only({each.overload.result for each in candidates})

    def _only(self, types: set[int]) -> int | None:
        return only if len(types) == 1 and not self._overloads.is_pseudo(only := types.pop()) else None

    def _common(self, listed: Types) -> int | None:
        """The type of a CASE or a COALESCE of these."""
        overloads, types = self._overloads, self._overloads.routines.types
        if len(set(listed)) == 1 and listed[0] != UNTYPED:
            return listed[0]
        if not all(each in types for each in listed):
            return None
        common, *others = [overloads.base(each) for each in listed if each and each != UNTYPED] or [TEXT.oid]
        for other in others:
            there, back = overloads.coerces(common, other), overloads.coerces(other, common)
            if None in (there, back) or types[other].category != types[common].category:
                return None
            if there and not back and not types[common].is_preferred:
                common = other
        return common


def operator_of(node: Node) -> str | None:
    """The operator that a node names, or that its syntax implies."""
    match node:
        case Operator(name) | Quantified(name):
            return name
        case Construct(Syntax.IN | Syntax.CASE_OF | Syntax.NULLIF | Syntax.IS_DISTINCT | Syntax.IS_NOT_DISTINCT):
            return "="
        case Construct(Syntax.NOT_IN):
            return "<>"
    return None


def _arms(query: Node) -> list[Select | None]:
    if isinstance(query, SetOperation):
        return _arms(query.left) + _arms(query.right)
    return [query if isinstance(query, Select) else None]
