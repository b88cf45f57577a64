"""Lowering tests against constants that other statements will have otherwise, to tests against parameters.

A test is lowered by the usual rules, for the values at hand. The constants in the result become parameters, and the
guard is that other values are lowered to the same but for those. So no rule needs to know of parameters.

Example: `date_trunc('day', at) >= '2024-02-01'` becomes `at >= ?`, and its argument for '2024-03-01 12:00' is March 2.
Near miss: `price > 1.255` compares at another scale than `price > 1.25` does, and so needs another plan.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from catalog.types import TIMES, Kind, Type
from rewriter.logical.nodes import Call, Construct, Expr, Node, Operator, Parameter, Quantified, Ref, Syntax, Token
from rewriter.logical.open_literals import OpenLiteral, OpenNumber, OpenString, literal_of
from rewriter.logical.trees import is_constant, rebuild, walk
from rewriter.lowering.constants import constant_value, listed_value
from rewriter.lowering.session_inputs import (
    COMPARISONS,
    CONTAINMENTS,
    Constant,
    SessionInputs,
    TracedConstants,
    as_compared,
    constant_operands,
)
from rewriter.lowering.text_names import PATTERN_OPERATORS
from rewriter.physical.nodes import COMPARE, Datum, Inexact, Op, Operation, Scalar, Stored, Value
from rewriter.physical.parameters import is_parameter_value
from rewriter.physical.type_rules import unwidened

T = TypeVar("T")
Lower = Callable[[Expr, SessionInputs], Scalar]
_Decode = Callable[[Any], Datum]

_TESTS = {*COMPARISONS, *CONTAINMENTS, *PATTERN_OPERATORS, "@>", "<@", "?"}
_LISTS = (Syntax.IN, Syntax.NOT_IN, Syntax.IS_DISTINCT, Syntax.IS_NOT_DISTINCT)
# The engine compares a value of these kinds with any constant of its kind, as both are.
_DIRECT = (Kind.INTEGER, Kind.TEXT, Kind.CHAR, Kind.ENUM, Kind.UUID, Kind.BOOLEAN, *TIMES)


class Compared(NamedTuple):
    subject: Expr
    constants: tuple[Expr, ...]


def compared_in(test: Expr) -> Compared | None:
    """The two sides of a test of one expression against constants."""
    match test:
        case Operator(name, (_, _) as args) if name in _TESTS:
            operands: tuple[Any, ...] = args
        case Construct(syntax, args) if syntax in _LISTS:
            operands = args
        case Quantified(_, _, value, Expr() as array):
            operands = value, array
        case _:
            return None
    subjects = [each for each in operands if not is_constant(each)]
    return Compared(subjects[0], tuple(x for x in operands if x is not subjects[0])) if len(subjects) == 1 else None


class Varying:
    """Some constant expressions, as a function of the values that each statement supplies for them."""

    def __init__(self, exprs: Sequence[Expr], asked: Sequence[Expr], inputs: SessionInputs) -> None:
        """`asked` are those forms of them that PostgreSQL may have evaluated."""
        constants = inputs.traced
        self.trace, self._exprs, self._inputs = constants.trace, exprs, inputs
        self._slots = list(dict.fromkeys(each.slot for each in walk(*exprs) if isinstance(each, OpenLiteral)))
        self.numbers = {each: constants.numbers[each] for each in asked if each in constants.numbers}
        self.inputs = (*self._slots, *self.numbers.values())

    @property
    def may_vary(self) -> bool:
        return bool(self._slots) or any(isinstance(node, Parameter | Token | Call) for node in walk(*self.numbers))

    def given(self, *values: Any) -> tuple[list[Expr], SessionInputs]:
        """The expressions with no open literal in them, and session inputs in which they have these values."""
        literals = {slot: literal_of(written) for slot, written in zip(self._slots, values, strict=False)}

        def close(node: Node) -> Node | None:
            return literals[node.slot] if isinstance(node, OpenLiteral) else None

        own = dict(zip((rebuild(each, close) for each in self.numbers), values[len(literals) :], strict=True))
        constants: Any = self._inputs.constants
        can_ask = self._inputs.can_ask and not self.trace.is_closed
        inputs = replace(self._inputs, constants=ChainMap(own, constants), can_ask=can_ask)
        return [rebuild(each, close) for each in self._exprs], inputs


def decided_by(key: Hashable, exprs: Sequence[Expr], inputs: SessionInputs, decide: Callable[..., T]) -> T:
    """What `decide` makes of some constants and the session inputs, with a guard that it does so for other values."""
    if not isinstance(inputs.constants, TracedConstants):
        return decide(exprs, inputs)
    varying = Varying(exprs, exprs, inputs)
    return varying.trace.decided(key, varying.inputs, lambda *values: decide(*varying.given(*values)))


def with_parameters(test: Expr, inputs: SessionInputs, lower: Lower) -> Scalar | None:
    """A test against constants that may vary, lowered. None if it is no such test. Raises Inexact."""
    if not (isinstance(inputs.constants, TracedConstants) and (sides := compared_in(test))):
        return None
    if not (varying := Varying(sides.constants, list(constant_operands(test)), inputs)).may_vary:
        return None

    def lowered(*values: Any) -> Scalar:
        exprs, given = varying.given(*values)
        own = dict(zip(map(id, sides.constants), exprs, strict=True))
        return lower(rebuild(test, lambda node: None if node is test else own.get(id(node), node)), given)

    def make(*values: Any) -> Scalar | None:
        try:
            return lowered(*values)
        except Inexact:
            return None

    is_comparison = isinstance(test, Construct) or (isinstance(test, Operator) and test.name in COMPARISONS)
    try:
        made = lowered(*(varying.trace.samples[each] for each in varying.inputs))
    except Inexact as inexact:
        if not is_comparison:  # The engine may take another pattern, and that would be worth another plan.
            varying.trace.decided((test, inexact.reason), varying.inputs, make)
        raise
    column = unwidened(lower(sides.subject, inputs)) if is_comparison and isinstance(sides.subject, Ref) else None
    shortcut = _shortcut(made, column, sides, varying, inputs) if isinstance(column, Stored) else None
    return varying.trace.generalised(test, varying.inputs, made, make, shortcut)


def _shortcut(
    made: Scalar, column: Stored, sides: Compared, varying: Varying, inputs: SessionInputs
) -> Callable[..., list[Datum] | None] | None:
    """A way to the arguments of a column's comparison that lowers nothing, if they are its constants as they are."""
    if not (isinstance(made, Operation) and made.op in (*COMPARE, Op.IN) and column.physical.kind in _DIRECT):
        return None
    subject, *constants = made.args
    if subject != column or len(constants) != len(sides.constants):
        return None
    decoders: list[tuple[int, _Decode]] = []
    for expr, constant in zip(sides.constants, constants, strict=True):
        asked, type_ = as_compared(expr, sides.subject), constant.physical.type
        if not is_parameter_value(constant) or type_.kind is not subject.physical.kind:
            return None
        if isinstance(asked, OpenNumber):
            decoders.append((varying.inputs.index(asked.slot), int))
        elif isinstance(asked, OpenString):
            decoders.append((varying.inputs.index(asked.slot), partial(_text, inputs, subject.physical.type)))
        elif asked in varying.numbers:
            sample = varying.trace.samples[number := varying.numbers[asked]]
            decoders.append((varying.inputs.index(number), partial(_evaluated, sample.type_oid, subject.physical.type)))
        else:
            return None

    def arguments(*values: Any) -> list[Datum] | None:
        decoded = [decode(values[at]) for at, decode in decoders]
        return None if None in decoded or math.inf in decoded or -math.inf in decoded else decoded

    samples = (varying.trace.samples[each] for each in varying.inputs)
    is_right = arguments(*samples) == [each.value for each in constants if isinstance(each, Value)]
    return arguments if is_right else None


def _text(inputs: SessionInputs, compared_with: Type, written: bytes) -> Datum:
    value = constant_value(literal_of(written), inputs, compared_with)
    return value.value if value else None


def _evaluated(type_oid: int, compared_with: Type, constant: Constant) -> Datum:
    """None for a constant of another kind. It needs converting, even if that has left its sample as it was."""
    value = listed_value(constant, compared_with) if constant.type_oid == type_oid else None
    return value.value if value and value.physical.kind is compared_with.kind else None
