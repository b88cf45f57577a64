"""Parameters: constants of an engine query that each statement supplies anew, so that one plan serves them all.

A plan is made for one statement's values, its *samples*. A `Trace` numbers those values, and records what the work made
of each:

- One that was only compared with becomes a `Parameter`. A *step* computes its argument from the statement's values.
- A decision that rests on some becomes a *guard*: a step that has no result, and that must decide the same again.
- Whatever reads a value outright ties the plan to that value. So a rule that knows nothing of parameters stays right.

A later statement replays the steps on its own values. If one fails, that statement is planned in full.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias, TypeVar

from catalog.types import INTEGER_MAX, Kind
from rewriter.physical.nodes import (
    Datum,
    EngineQuery,
    Inexact,
    Listed,
    Lookup,
    Op,
    Operation,
    Output,
    Outputs,
    PhysicalType,
    Scalar,
    Stored,
    Value,
    columns_of,
    parts,
    replaced,
)

T = TypeVar("T")
Arguments: TypeAlias = Sequence[Any]  # By number. That of a `Parameter` is a `Datum`.

_CONNECTIVES = (Op.AND, Op.OR, Op.NOT)


class ValueNeeded(Inexact):
    """The value of a parameter was read once its plan was made. The query must be `bound` first."""


class Parameter(Value):
    """A constant whose value is `arguments[number]`, which fits its physical type and is never NULL or infinite.

    It occurs only as a later operand of a test, perhaps in a cast: `x < ?`, `x IN (?, ?)` or `x LIKE ?`.
    """

    __slots__ = ("number", "trace")
    number: int
    trace: Trace

    def __init__(self, number: int, physical: PhysicalType, trace: Trace) -> None:
        for name, value in (("number", number), ("physical", physical), ("trace", trace)):
            object.__setattr__(self, name, value)

    @property
    def value(self) -> Datum:
        if self.trace.is_closed:
            raise ValueNeeded
        value: Datum = self.trace.read(self.number)
        return value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self.number == other.number and self.trace is other.trace

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"Parameter({self.number})"


class ListedParameter(Listed):
    """A table of constants whose values are `arguments[number]`."""

    __slots__ = ("number", "trace")
    number: int
    trace: Trace

    def __init__(self, number: int, columns: tuple[Stored, ...], trace: Trace) -> None:
        for name, value in (("number", number), ("columns", columns), ("trace", trace)):
            object.__setattr__(self, name, value)

    @property
    def values(self) -> tuple[tuple[Datum, ...], ...]:
        if self.trace.is_closed:
            raise ValueNeeded
        values: tuple[tuple[Datum, ...], ...] = self.trace.read(self.number)
        return values

    @property
    def rows(self) -> int:
        return len(self.trace.samples[self.number][0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedParameter) and self.number == other.number and self.trace is other.trace

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"ListedParameter({self.number})"


class Step(NamedTuple):
    inputs: tuple[int, ...]
    samples: list[Any]  # Of its inputs.
    outputs: slice
    compute: Callable[..., Sequence[Any] | None]  # The outputs, or None if the plan does not hold for these inputs.

    @property
    def is_tie(self) -> bool:
        """Whether its one input was read, and so must stay as it is."""
        return self.compute is _fails


def replay(steps: Iterable[Step], arguments: list[Any]) -> bool:
    """Fill in the arguments that these steps compute, which start out as the samples. False if a guard fails."""
    for inputs, samples, outputs, compute in steps:
        if (values := [arguments[number] for number in inputs]) != samples:
            if (results := compute(*values)) is None:
                return False
            arguments[outputs] = results
    return True


class Trace:
    """What one piece of work has made of its samples. It belongs to that work until it is closed."""

    def __init__(self, samples: Arguments = ()) -> None:
        self.samples = list(samples)
        self.is_closed = False
        self._steps: dict[Hashable, Step] = {}

    def add(self, sample: object) -> int:
        """Number a value that each statement will supply."""
        self.samples.append(sample)
        return len(self.samples) - 1

    def read(self, number: int) -> Any:
        """A sample, to which the work is tied from now on."""
        self.step(None, (number,), (), _fails)
        return self.samples[number]

    def step(
        self, key: Hashable, inputs: tuple[int, ...], results: Sequence[Any], compute: Callable[..., Any]
    ) -> range:
        """Record that `compute` gives these results for the samples, and number them. Equal keys mean the same step."""
        if self.is_closed:  # A plan is being described, which binds no one.
            return range(0)
        if (step := self._steps.get(key := (key, inputs))) is None:
            outputs = slice(len(self.samples), len(self.samples) + len(results))
            step = self._steps[key] = Step(inputs, [self.samples[each] for each in inputs], outputs, compute)
            self.samples += results
        return range(step.outputs.start, step.outputs.stop)

    def decided(self, key: Hashable, inputs: tuple[int, ...], decide: Callable[..., T]) -> T:
        """What `decide` makes of the samples, with a guard that it makes the same of other values."""
        outcome = decide(*(self.samples[each] for each in inputs))
        self.step(key, inputs, (), lambda *values: () if decide(*values) == outcome else None)
        return outcome

    def generalised(
        self,
        key: Hashable,
        inputs: tuple[int, ...],
        test: Scalar,
        make: Callable[..., Scalar | None],
        shortcut: Callable[..., Sequence[Datum] | None] | None = None,
    ) -> Scalar:
        """The test that `make` gives for the samples, with parameters for the constants that it compares with.

        The guard is that `make` gives the same test for other values, but for those constants. A `shortcut` gives just
        those, for a test that is sure to be the same.
        """
        if self.is_closed:
            return test
        form, values = _taken_apart(test)

        def compute(*given: Any) -> Sequence[Datum] | None:
            other, constants = _taken_apart(made) if (made := make(*given)) else (None, None)
            return constants if other == form else None

        numbers = iter(self.step((key, form, *values), inputs, values, shortcut or compute))
        return _with_constants(test, lambda constant: Parameter(next(numbers), _roomy(constant.physical), self))

    def close(self, used: Iterable[int], unused: Iterable[int] = ()) -> list[Step]:
        """End the work, and list the steps to replay, in order.

        Its result has the `used` values in it, and rests on nothing that was made of the `unused` ones.
        """
        idle, needed, steps = set(unused), set(used), []
        for step in self._steps.values():
            if not idle.isdisjoint(step.inputs):
                idle.update(range(step.outputs.start, step.outputs.stop))
        for step in reversed(self._steps.values()):
            outputs = range(step.outputs.start, step.outputs.stop)
            if not needed.isdisjoint(outputs) if outputs else idle.isdisjoint(step.inputs):
                needed.update(step.inputs)
                steps.append(step)
        assert needed.isdisjoint(idle)
        self.is_closed, self._steps = True, {}
        return steps[::-1]


def parameters_in(query: EngineQuery) -> Iterator[Parameter | ListedParameter]:
    for each in query.queries():
        if isinstance(each.table, ListedParameter):
            yield each.table
        yield from _parameters(each.scalars())


def bound(query: EngineQuery, arguments: Arguments) -> EngineQuery:
    """The query with a `Value` for each parameter."""
    return _rebound(query, partial(_constant, arguments)) if arguments and _has_parameters(query) else query


def bound_scalars(scalars: Outputs, arguments: Arguments) -> Outputs:
    return _put(scalars, partial(_constant, arguments))


def sampled(query: EngineQuery) -> EngineQuery:
    """The query as it is for the statement that it was planned for. It is for estimates, which need no guard."""
    first = next(parameters_in(query), None)
    return bound(query, first.trace.samples) if first else query


def retraced(query: EngineQuery, trace: Trace) -> EngineQuery:
    """The query with parameters of another trace, which starts from the same numbers."""

    def again(part: object) -> Parameter | ListedParameter | None:
        if type(part) is Parameter:
            return Parameter(part.number, part.physical, trace)
        return ListedParameter(part.number, part.columns, trace) if type(part) is ListedParameter else None

    return _rebound(query, again)


def decided(key: Hashable, scalars: Outputs, decide: Callable[[Outputs], T]) -> T:
    """What `decide` makes of some scalars with their values. If they have parameters, a guard keeps it so."""
    if not (found := list(_parameters(parts(scalars if isinstance(scalars, tuple) else [scalars])))):
        return decide(scalars)
    numbers = tuple(each.number for each in found)
    return found[0].trace.decided((key, scalars), numbers, partial(_with_values, decide, scalars, numbers))


def derived(key: Hashable, test: Scalar, rewrite: Callable[[Any], Scalar]) -> Scalar:
    """Another test that `rewrite` makes of one with its values, with parameters of its own. Raises Inexact."""
    if not (found := list(_parameters(parts([test])))):
        return rewrite(test)
    trace, numbers = found[0].trace, tuple(each.number for each in found)

    def make(*values: Datum) -> Scalar | None:
        try:
            return _with_values(rewrite, test, numbers, *values)
        except Inexact:
            return None

    if (made := make(*(trace.samples[each] for each in numbers))) is None:
        trace.decided((key, test), numbers, make)
        raise Inexact
    return trace.generalised((key, test), numbers, made, make)


def decided_by_rows(key: Hashable, tables: Sequence[Listed], decide: Callable[[Mapping[Listed, Listed]], T]) -> T:
    """`decided`, for tables of constants. `decide` is given each of them with its values."""
    trace, numbers, given = _by_rows(tables)
    return trace.decided(key, numbers, lambda *values: decide(given(values))) if trace else decide(given(()))


def derived_from_rows(
    key: Hashable, tables: Sequence[Listed], make: Callable[[Mapping[Listed, Listed]], Scalar]
) -> Scalar:
    """`derived`, for tables of constants. `make` is given each of them with its values."""
    trace, numbers, given = _by_rows(tables)
    test = make(given([trace.samples[each] for each in numbers] if trace else ()))
    return trace.generalised(key, numbers, test, lambda *values: make(given(values))) if trace else test


def with_known_tests(query: EngineQuery, known: frozenset[Operation]) -> EngineQuery:
    """The query with a known test in the place of each of its own that has parameters, and is that one but for them."""
    by_form = {(form, *values): each for each in known for form, values in [_taken_apart(each)]}
    subjects = {(each.op, *columns_of(each)) for each in known}

    def find(test: Scalar) -> Scalar | None:
        form, values = _taken_apart(test)
        return by_form.get((form, *values))

    def edit(part: Any) -> Any:
        if isinstance(part, Operation) and part.op not in _CONNECTIVES and (part.op, *columns_of(part)) in subjects:
            return decided(known, part, find) or part if any(_parameters(parts([part]))) else part
        return None

    return _rebound(query, edit)


def is_parameter_value(constant: Scalar | None) -> bool:
    return type(constant) is Value and constant.value not in (None, math.inf, -math.inf)


@lru_cache(1024)
def _has_parameters(query: EngineQuery) -> bool:
    return any(parameters_in(query))


def _by_rows(
    tables: Sequence[Listed],
) -> tuple[Trace | None, tuple[int, ...], Callable[[Arguments], Mapping[Listed, Listed]]]:
    varying = [each for each in tables if isinstance(each, ListedParameter)]

    def given(values: Arguments) -> Mapping[Listed, Listed]:
        listed = {each: Listed(each.columns, own) for each, own in zip(varying, values, strict=True)}
        return {each: listed.get(each, each) for each in tables}  # type: ignore[call-overload]

    return varying[0].trace if varying else None, tuple(each.number for each in varying), given


def _fails(*_: object) -> None:
    return None


def _parameters(outputs: Iterable[Output]) -> Iterator[Parameter]:
    for part in outputs:
        if isinstance(part, Parameter):
            yield part
        elif isinstance(part, Lookup):
            yield from _parameters(parts(part.lookup_query.operands))


def _constant(arguments: Any, part: object) -> Value | Listed | None:
    if type(part) is Parameter:
        return Value(arguments[part.number], part.physical)
    return Listed(part.columns, arguments[part.number]) if type(part) is ListedParameter else None


def _with_values(function: Callable[[Outputs], T], scalars: Outputs, numbers: tuple[int, ...], *values: Datum) -> T:
    return function(_put(scalars, partial(_constant, dict(zip(numbers, values, strict=True)))))


def _rebound(query: EngineQuery, put: Callable[[Any], Any]) -> EngineQuery:
    if query.nested or query.appended:
        query = query.with_nested(lambda nested: _rebound(nested, put))
    if isinstance(query.table, ListedParameter):
        query = replace(query, table=put(query.table) or query.table)
    joins = tuple(replace(each, on=_put(each.on, put)) for each in query.joins)
    outputs, terms, split_by = _put((query.outputs, query.filter, query.split_by), put)  # type: ignore[type-var]
    top = query.top and query.top.with_scalars(lambda each: _put(each, put))
    return replace(query, outputs=outputs, filter=terms, split_by=split_by, joins=joins, top=top)


def _put(node: Outputs, put: Callable[[Any], Any]) -> Outputs:
    """Edit from the top down, and copy only what changes. A number's scale may have the same parameters as it has."""

    def visit(part: Any) -> Any:
        if type(part) is tuple:
            items = tuple(map(visit, part))
            return part if all(new is old for new, old in zip(items, part, strict=True)) else items
        if type(part) is Value or isinstance(part, Stored):
            return part
        if (edited := put(part)) or type(part) is Parameter:
            return edited or part
        physical = part.physical
        if physical.shown_scale and (scale := visit(physical.shown_scale)) is not physical.shown_scale:
            physical = replace(physical, shown_scale=scale)
        if type(part) is Operation:
            args = visit(part.args)
            return part if args is part.args and physical is part.physical else Operation(part.op, args, physical)
        if not any(_parameters(parts([part]))):
            return part
        made = replaced(part, lambda each: None if each is part else visit(each))
        if isinstance(made, Lookup):
            asked = made.lookup_query
            asked = replace(asked, operands=visit(asked.operands), domain=_rebound(asked.domain, put))
            made = replace(made, lookup_query=asked)
        return replace(made, physical=physical)

    result: Outputs = visit(node)
    return result


def _taken_apart(test: Scalar) -> tuple[Scalar, list[Datum]]:
    """A test with a blank for each constant that it compares with, and those constants."""
    values: list[Datum] = []
    blanks = count()

    def blank(constant: Value) -> Scalar:
        values.append(constant.value)
        return Stored(f"?{next(blanks)}", _roomy(constant.physical))

    return _with_constants(test, blank), values


def _with_constants(test: Scalar, put: Callable[[Value], Scalar]) -> Scalar:
    def operand(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Operation) and scalar.op is Op.CAST and is_parameter_value(scalar.args[0]):
            return Operation(Op.CAST, (operand(scalar.args[0]),), _roomy(scalar.physical))
        return put(scalar) if isinstance(scalar, Value) and is_parameter_value(scalar) else scalar

    if not isinstance(test, Operation) or test.op is Op.CASE or test.physical.kind is not Kind.BOOLEAN:
        return test
    if test.op in _CONNECTIVES:
        return Operation(test.op, tuple(_with_constants(each, put) for each in test.args), test.physical)
    subject, *rest = test.args
    if isinstance(subject, Operation) and subject.op is Op.CAST and subject.physical.kind is Kind.NUMERIC:
        subject = replace(subject, physical=_roomy(subject.physical))  # Its bound may be that of the constant.
    return Operation(test.op, (subject, *map(operand, rest)), test.physical)


def _roomy(physical: PhysicalType) -> PhysicalType:
    """The physical type of all the constants that the engine would hold as it holds one of this."""
    match physical.kind:
        case Kind.INTEGER:
            return PhysicalType(physical.type, bound=INTEGER_MAX[physical.type.oid])
        case Kind.NUMERIC:
            return replace(physical, bound=10**physical.digits - 1)
        case Kind.QUANTITY:
            return physical
    return PhysicalType(physical.type, physical.as_text)
