"""Translating an expression for the engine, if and only if the engine is sure to agree with PostgreSQL.

Numbers carry a bound on their magnitude, known from the data. Arithmetic is lowered only where the
bounds rule out overflow, so whatever could raise is left for PostgreSQL to raise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from catalog.types import FLOAT8, INT2, INT4, INT8, INTEGER_MAX, NUMERIC, TIMESTAMP, Kind
from rewriter.constants import array_values, constant_value
from rewriter.needs import Answers, as_compared, is_constant
from rewriter.scalars import BOOLEAN, SCALE, Capabilities, Form, Op, Operation, Scalar, Value
from rewriter.tree import NULL, Cast, Construct, Expr, Operator, Quantified, Ref, String, Syntax

_COMPARISONS = {
    "=": Op.EQUAL,
    "<>": Op.NOT_EQUAL,
    "<": Op.LESS,
    "<=": Op.LESS_OR_EQUAL,
    ">": Op.GREATER,
    ">=": Op.GREATER_OR_EQUAL,
}
_ARITHMETIC = {"+": Op.ADD, "-": Op.SUBTRACT, "*": Op.MULTIPLY, "/": Op.DIVIDE, "%": Op.MODULO}
_NEGATED = {
    Syntax.IS_NOT_NULL: Syntax.IS_NULL,
    Syntax.IS_NOT_TRUE: Syntax.IS_TRUE,
    Syntax.IS_NOT_FALSE: Syntax.IS_FALSE,
    Syntax.IS_NOT_DISTINCT: Syntax.IS_DISTINCT,
    Syntax.NOT_IN: Syntax.IN,
}
# The parser qualifies the SQL-standard type names, so these cannot be shadowed.
_CASTS = {
    f'"pg_catalog"."{type_.name.removeprefix("pg_catalog.")}"': type_ for type_ in (INT2, INT4, INT8, NUMERIC, FLOAT8)
}
_MAX_NESTED_CHOICES = 3
_EXACT_NUMBERS = {Kind.INTEGER, Kind.NUMERIC}


class _Inexact(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Inexact


def sorts_exactly(form: Form) -> bool:
    if form.kind is Kind.TEXT:
        return bool(form.type.collation and form.type.collation.bytewise)
    return form.kind not in (Kind.OPAQUE, Kind.CHAR, Kind.ENUM)


@dataclass(frozen=True, slots=True)
class Lowering:
    column: Callable[[Ref], Scalar | None]
    answers: Answers
    capabilities: Capabilities
    choices: int = 0  # The CASEs and COALESCEs around the expression at hand.

    def lower(self, expr: Expr) -> Scalar | None:
        try:
            return self._scalar(expr)
        except _Inexact:
            return None

    def _scalar(self, expr: Expr) -> Scalar:
        if isinstance(expr, Ref) or is_constant(expr):
            return _found(self.column(expr) if isinstance(expr, Ref) else constant_value(expr, self.answers))
        match expr:
            case Construct(syntax, args) if syntax in _NEGATED:
                return self._test(Op.NOT, self._scalar(Construct(_NEGATED[syntax], args)))
            case Construct(Syntax.AND | Syntax.OR | Syntax.NOT | Syntax.IS_TRUE as syntax, args):
                return self._test(Op[syntax.name], *map(self._boolean, args))
            case Construct(Syntax.IS_FALSE, (arg,)):
                return self._test(Op.IS_TRUE, self._test(Op.NOT, self._boolean(arg)))
            case Construct(Syntax.IS_NULL, (arg,)):
                value = self._scalar(arg)
                _require(value.form.type.kind is not Kind.OPAQUE)  # A row is null if all its fields are.
                return self._test(Op.IS_NULL, value)
            case Construct(Syntax.IS_DISTINCT, (left, right)):
                return self._compare(Op.IS_DISTINCT, left, right)
            case Operator(name, (left, right)) if name in _COMPARISONS:
                return self._compare(_COMPARISONS[name], left, right)
            case Construct(Syntax.IN, (value, *items)):
                # A list is first brought to one type, which only matters for floats and mixed lists.
                _require(all(map(is_constant, items)) and len({isinstance(item, String) for item in items}) == 1)
                subject = self._scalar(value)
                return self._in(subject, [self._operand(item, value, subject) for item in items])
            case Quantified("=", "ANY", value, Expr() as array):
                elements = array_values(array, self.answers)
                return self._in(self._scalar(value), [_found(element) for element in elements or [None]])
            case Operator("~~" | "!~~" as name, (value, pattern)):
                like = self._like(self._scalar(value), pattern)
                return like if name == "~~" else self._test(Op.NOT, like)
            case Operator("-", (arg,)):
                return self._arithmetic(Op.SUBTRACT, Value(0, Form(INT2)), self._scalar(arg))
            case Operator(name, (left, right)) if name in _ARITHMETIC:
                return self._arithmetic(_ARITHMETIC[name], self._scalar(left), self._scalar(right))
            case Construct(Syntax.CASE, (*pairs, default)):
                return self._nested()._case(pairs[::2], [*pairs[1::2], default])
            case Construct(Syntax.CASE_OF, (Ref() as column, *pairs, default)):
                tests = [Operator("=", (column, value)) for value in pairs[::2]]
                return self._nested()._case(tests, [*pairs[1::2], default])
            case Construct(Syntax.COALESCE, args) if len(args) > 1:
                return self._nested()._case([Construct(Syntax.IS_NOT_NULL, (arg,)) for arg in args[:-1]], args)
            case Cast(arg, name) if name in _CASTS:
                value = self._scalar(arg)
                if value.form.kind is Kind.NUMERIC and _CASTS[name] is NUMERIC:
                    return value
                _require(value.form.kind is Kind.INTEGER)
                return self._cast(value, Form(_CASTS[name], bound=value.form.bound))
        raise _Inexact

    def _boolean(self, expr: Expr) -> Scalar:
        value = self._scalar(expr)
        _require(value.form.kind is Kind.BOOLEAN)
        return value

    def _operand(self, expr: Expr, other: Expr, lowered: Scalar) -> Scalar:
        if not is_constant(expr):
            return self._scalar(expr)
        return _found(constant_value(as_compared(expr, other), self.answers, lowered.form.type))

    def _compare(self, op: Op, left: Expr, right: Expr) -> Scalar:
        if is_constant(left):
            op, left, right = mirrored(op), right, left
        first = self._scalar(left)
        operands = self._comparable([first, self._operand(right, left, first)])
        if op not in (Op.EQUAL, Op.NOT_EQUAL, Op.IS_DISTINCT):
            _require(all(sorts_exactly(each.form) for each in operands if not isinstance(each, Value)))
        return self._test(op, *operands)

    def _in(self, subject: Scalar, items: list[Scalar]) -> Scalar:
        _require(subject.form.kind is not Kind.FLOAT)
        return self._test(Op.IN, *self._comparable([subject, *items]))

    def _like(self, subject: Scalar, pattern: Expr) -> Scalar:
        _require(subject.form.kind is Kind.TEXT)
        value = constant_value(pattern, self.answers, subject.form.type)
        _require(value and isinstance(value.value, str) and not {"_", "\\"} & set(value.value))
        return self._test(Op.LIKE, *self._comparable([subject, _found(value)]))

    def _comparable(self, operands: list[Scalar]) -> list[Scalar]:
        """The operands in one form, in which the engine's comparison is PostgreSQL's."""
        kinds = {operand.form.kind for operand in operands}
        if kinds == {Kind.INTEGER}:
            return operands
        if kinds <= _EXACT_NUMBERS:
            common = _common_number([operand.form for operand in operands])
        elif kinds == {Kind.FLOAT}:
            common = Form(FLOAT8)
        elif kinds == {Kind.DATE, Kind.TIMESTAMP}:
            common = Form(TIMESTAMP)
        else:
            same = operands[0].form.type.equal_means_identical
            _require(Kind.OPAQUE not in kinds and all(same(each.form.type) for each in operands))
            return operands
        return [self._cast(operand, common) for operand in operands]

    def _arithmetic(self, op: Op, left: Scalar, right: Scalar) -> Scalar:
        a, b = left.form, right.form
        _require({a.kind, b.kind} <= _EXACT_NUMBERS)
        form = _common_number([a, b])
        if op in (Op.DIVIDE, Op.MODULO):
            _require(form.kind is Kind.INTEGER and isinstance(right, Value))
            _require(isinstance(right, Value) and isinstance(right.value, int) and right.value > 0)
        elif op is Op.MULTIPLY:
            form = replace(form, scale=a.scale + b.scale, bound=max(a.bound, 1) * max(b.bound, 1))
        else:
            form = replace(form, bound=sum(each.bound * 10 ** (form.scale - each.scale) for each in (a, b)))
        operands = [
            self._cast(each, replace(form, scale=each.form.scale) if op is Op.MULTIPLY else form)
            for each in (left, right)
        ]
        if a.shown_scale or b.shown_scale:
            combine = Op.ADD if op is Op.MULTIPLY else Op.GREATEST
            form = replace(form, shown_scale=self._operation(combine, [shown_scale(a), shown_scale(b)], SCALE))
        return self._operation(op, operands, form)

    def _nested(self) -> "Lowering":
        """A choice repeats its operands, so nested ones grow exponentially."""
        _require(self.choices < _MAX_NESTED_CHOICES)
        return replace(self, choices=self.choices + 1)

    def _case(self, tests: Sequence[Expr], results: Sequence[Expr]) -> Scalar:
        conditions = list(map(self._boolean, tests))
        values = [None if result == NULL else self._scalar(result) for result in results]
        forms = [value.form for value in values if value]
        kinds = {form.kind for form in forms}
        _require(kinds and (kinds <= _EXACT_NUMBERS or kinds == {Kind.BOOLEAN}))
        form = _common_number(forms) if kinds <= _EXACT_NUMBERS else BOOLEAN

        def choose(branches: list[Scalar], form: Form) -> Scalar:
            pairs = (part for pair in zip(conditions, branches, strict=False) for part in pair)
            return self._operation(Op.CASE, [*pairs, branches[-1]], form)

        branches = [self._cast(value, form) if value else Value(None, form) for value in values]
        if any(each.shown_scale or each.scale != form.scale for each in forms):
            scales = [shown_scale(value.form) if value else Value(None, SCALE) for value in values]
            form = replace(form, shown_scale=choose(scales, SCALE))
        return choose(branches, form)

    def _cast(self, value: Scalar, form: Form) -> Scalar:
        if isinstance(value, Value) and value.form.kind is not Kind.DATE and form.kind is not Kind.FLOAT:
            return Value(value.value, self._fitting(form))
        return self._operation(Op.CAST, [value], form)

    def _test(self, op: Op, *args: Scalar) -> Scalar:
        return self._operation(op, args, BOOLEAN)

    def _operation(self, op: Op, args: Sequence[Scalar], form: Form) -> Scalar:
        _require(op in self.capabilities.operations)
        return Operation(op, tuple(args), self._fitting(form))

    def _fitting(self, form: Form) -> Form:
        _require(form.kind is not Kind.INTEGER or form.bound <= INTEGER_MAX[form.type.oid])
        _require(form.kind is not Kind.NUMERIC or form.digits <= self.capabilities.decimal_digits)
        return form


def mirrored(op: Op) -> Op:
    """The comparison that says the same with its operands swapped."""
    pairs = ((Op.LESS, Op.GREATER), (Op.LESS_OR_EQUAL, Op.GREATER_OR_EQUAL))
    return next((pair[op is pair[0]] for pair in pairs if op in pair), op)


def shown_scale(form: Form) -> Scalar:
    return form.shown_scale or Value(form.scale, SCALE)


def _common_number(forms: list[Form]) -> Form:
    """PostgreSQL's result type for mixed numbers, wide enough for each of them."""
    if all(form.kind is Kind.INTEGER for form in forms):
        type_ = max((form.type for form in forms), key=lambda each: INTEGER_MAX[each.oid])
    else:
        type_ = NUMERIC
    scale = max(form.scale for form in forms)
    return Form(type_, scale=scale, bound=max(form.bound * 10 ** (scale - form.scale) for form in forms))


def _found(value: Scalar | None) -> Scalar:
    if value is None:
        raise _Inexact
    return value
