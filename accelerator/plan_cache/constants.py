"""A statement's constants: having PostgreSQL evaluate them, or going ahead on a guess that it then confirms."""

from collections.abc import Hashable, Iterable, Sequence

from accelerator.interface import Request
from accelerator.plan_cache.guessing import guessed
from accelerator.session.injected import InjectedSession
from accelerator.session.probe import Probe
from pgwire.batch import Reply
from pgwire.frontend import BINARY, Bind
from rewriter.logical.deparse import render
from rewriter.logical.nodes import Parameter, Select
from rewriter.logical.open_literals import OpenLiteral, spliced
from rewriter.logical.trees import nodes_of, walk
from rewriter.lowering.session_inputs import Constant

_MOST_REMEMBERED = 256
_BYTES_ON_THE_LOOP = 4 << 10


def are_long(values: Iterable[bytes | None]) -> bool:
    """Whether working through these literals or constants, lists as a rule, would hold up other clients."""
    return sum(map(len, filter(None, values))) > _BYTES_ON_THE_LOOP


class Constants:
    """The constants of one compiled plan, and what each has lately come to. It belongs to the event loop."""

    def __init__(self, select: Select) -> None:
        self.exprs, self.sql = select.outputs, render(select)
        self._slots = [[x.slot for x in walk(each) if isinstance(x, OpenLiteral)] for each in self.exprs]
        self._parameters = [[x.number - 1 for x in nodes_of(Parameter, each)] for each in self.exprs]
        self._latest: Sequence[Constant] = ()
        self._remembered: dict[Hashable, Constant] = {}

    def guess(self, literals: Sequence[bytes], bind: Bind, probe: Probe) -> list[Constant] | None:
        """What they were for the same literals and parameters, or else what they are spelled like."""
        values = []
        for expr, key, latest in zip(self.exprs, self._keys(literals, bind, probe), self._latest, strict=True):
            if (value := self._remembered.get(key) or guessed(expr, latest.type_oid, literals, bind, probe)) is None:
                return None
            values.append(value)
        return values

    def remember(self, literals: Sequence[bytes], bind: Bind, probe: Probe, values: Sequence[Constant]) -> None:
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.clear()
        self._remembered.update(zip(self._keys(literals, bind, probe), values, strict=True))
        self._latest = values

    def _keys(self, literals: Sequence[bytes], bind: Bind, probe: Probe) -> list[Hashable]:
        return [
            (at, probe.state, *[literals[slot] for slot in slots], *[bind.values[each] for each in parameters])
            for at, (slots, parameters) in enumerate(zip(self._slots, self._parameters, strict=True))
        ]


class Evaluations:
    """The constants of one statement. Each select of them is run once, however many plans are tried."""

    def __init__(self, injected: InjectedSession, request: Request, probe: Probe, literals: Sequence[bytes]) -> None:
        self.injected, self.probe, self.literals = injected, probe, literals
        self._bind = request.bind
        self._replies: dict[bytes, tuple[Reply, Reply]] = {}
        self._guesses: dict[bytes, tuple[Constants, list[Constant]]] = {}  # By the select, like the replies.

    def queue(self, constants: Constants) -> None:
        if constants.exprs:
            self._queued(constants)

    def guess(self, constants: Constants) -> bool:
        """Guess their values if it can, and queue them to be evaluated. `were_right` must be asked afterwards."""
        if not constants.exprs:
            return True
        if are_long((*self.literals, *self._bind.values)):
            return False
        if (values := constants.guess(self.literals, self._bind, self.probe)) is not None:
            self._guesses[spliced(constants.sql, self.literals)] = constants, values
            self._queued(constants)
        return values is not None

    def were_right(self) -> bool:
        """Whether PostgreSQL has come to the values that were guessed. From now on, its own are given."""
        guesses, self._guesses = self._guesses, {}
        return all(self._evaluated(constants) == values for constants, values in guesses.values())

    async def values(self, constants: Constants) -> Sequence[Constant]:
        if not constants.exprs:
            return ()
        if guess := self._guesses.get(spliced(constants.sql, self.literals)):
            return guess[1]
        if not self._queued(constants)[1].is_complete:
            await self.injected.send()
        return self._evaluated(constants)

    def _queued(self, constants: Constants) -> tuple[Reply, Reply]:
        if (sql := spliced(constants.sql, self.literals)) not in self._replies:
            values = Bind(formats=self._bind.formats, values=self._bind.values, result_formats=(BINARY,))
            self._replies[sql] = self.injected.next_batch.query(sql, self.probe.parameter_types, values)
        return self._replies[sql]

    def _evaluated(self, constants: Constants) -> list[Constant]:
        description, result = self._queued(constants)
        (row,) = result.rows
        values = [Constant(column.type_oid, data) for column, data in zip(description.fields, row, strict=True)]
        constants.remember(self.literals, self._bind, self.probe, values)
        return values
