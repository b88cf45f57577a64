"""Questions: selects whose rows the planner needs, and the proof that those rows still hold for the finish.

A question runs in the client's session, for every statement. It is planned like any select, so what it reads of a
cache is the very version that the rest of the statement reads. What it reads of PostgreSQL's own tables may change
before the finish takes its snapshot. So the finish has a *guard*, which asks again and raises if the rows differ.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count
from typing import TypeVar

from catalog.types import Kind
from pgwire.framing import Reader
from rewriter import cost
from rewriter.logical.nodes import (
    NULL,
    TRUE,
    Aggregate,
    Call,
    Construct,
    Derived,
    Expr,
    Join,
    JoinKind,
    Node,
    Number,
    Operator,
    Partial,
    Projection,
    Query,
    Ref,
    Scan,
    Select,
    SetOperation,
    Syntax,
    Tail,
    Template,
    Token,
    Verbatim,
    Volatile,
    WindowCall,
)
from rewriter.logical.open_literals import mark
from rewriter.logical.trees import (
    builtin,
    free_relations,
    is_aggregation,
    is_constant,
    is_plain,
    meant,
    position,
    rebuild,
    rebuild_below,
    renumbered,
    substitute,
    walk,
)
from rewriter.logical.types import likely_type
from rewriter.lowering.constants import has_default_collation, may_come_from_name
from rewriter.lowering.relation import Input
from rewriter.lowering.session_inputs import Constant, Records, SessionInputs, as_count
from rewriter.physical.nodes import Listed
from rewriter.physical.parameters import ListedParameter, Trace

T = TypeVar("T", bound=Hashable)
Rows = list[tuple[Constant, ...]]

MOST_ROWS = 20_000  # In an answer.
MOST_READ = 100_000  # Rows of a table that PostgreSQL reads for a question, unless by its key.
CHANGED = "pgwide: rows that were read first have changed"  # In the error that a guard raises.

_MOST_QUESTIONS = 12  # Each is a round trip.
_SAME = (
    "(SELECT pg_catalog.sha256(pg_catalog.string_agg(t.r, ''::pg_catalog.bytea ORDER BY t.r)) FROM ({}) AS t(r)) "
    "OPERATOR(pg_catalog.=) pg_catalog.decode({}, 'hex')"
)
_OR_RAISE = f"pg_catalog.boolin(pg_catalog.textout(CASE WHEN {{}} THEN 'true' ELSE '{CHANGED}' END))"


class Use(Enum):
    """What an answer is for, which decides how far two runs of its question may differ."""

    TABLE = auto()  # Nothing else computes these rows.
    VALUE = auto()  # The finish may compute it again. A sum of floats may round otherwise there.
    DOMAIN = auto()  # The finish computes it again, and joins by it.


class Unanswered(Exception):
    """Planning cannot go on until PostgreSQL has run `statement`, which gives the question's `Records`."""

    def __init__(self, question: Select, statement: Query) -> None:
        self.question, self.statement = question, statement


@dataclass(frozen=True, slots=True, eq=False)
class Answer:
    """What a question gave. Its rows are had only through steps of the trace, as each statement asks anew."""

    types: tuple[int, ...]
    records: Records
    trace: Trace
    statement: Query
    seconds: float  # To ask for it, and to hand it to the engine.
    is_repeatable: bool

    def first_row(self) -> range:
        """The number of each constant in it."""
        return self.trace.step("row", (self.records.number,), _rows(self.records)[0], lambda other: _rows(other)[0])

    def digest(self) -> Token:
        (number,) = self.trace.step("digest", (self.records.number,), _digest(self.records), _digest)
        return Token(mark(number))

    def listed(self, make: Callable[[Rows], tuple[T, Input] | None]) -> tuple[T, Input] | None:
        """What `make` decides from the rows, and its table of them as a parameter.

        The guard is that it decides the same from other rows, and makes a table like it and of about its size.
        """

        def form(decision: T, source: Input) -> tuple[Hashable, Listed]:
            table = source.table
            assert isinstance(table, Listed)
            return (decision, table.columns, source.filter, table.rows.bit_length() // 2), table

        def compute(records: Records) -> list[object] | None:
            other, table = form(*again) if (again := make(_rows(records))) else (None, own)
            return [table.values] if other == expected else None

        if (made := make(_rows(self.records))) is None:
            return None
        expected, own = form(*made)
        (number,) = self.trace.step(expected, (self.records.number,), [own.values], compute)
        return made[0], replace(made[1], table=ListedParameter(number, own.columns, self.trace))


@dataclass(frozen=True, slots=True)
class Questions:
    """The questions of one statement."""

    rewrite: Callable[[Node], Node | None]  # An edit that puts partial rows in the place of cached tables.
    partial_rows: Callable[[Node], float]
    seconds: Callable[[Node], float]
    ids: Iterator[int]
    inputs: SessionInputs
    subqueries: dict[Expr, Expr] = field(default_factory=dict)  # By placeholder.
    _answers: dict[Select, Answer | None] = field(default_factory=dict)

    def rewritten(self, query: Query) -> Query:
        return rebuild(substitute(query, self.subqueries), self.rewrite)

    def can_ask(self, query: Query, use: Use) -> bool:
        """Whether a query stands alone, is cheap, and is repeatable enough for this use."""
        query = substitute(query, self.subqueries)
        nodes = list(walk(query))
        if free_relations(query) or any(isinstance(each, Partial | Volatile) for each in nodes):
            return False
        for each in nodes:
            if isinstance(each, Derived) and (each.sealed or (each.shared and not _is_repeatable(each))):
                return False  # The other readers of a shared CTE must get the same rows.
        if use is not Use.TABLE and not _is_repeatable(query, may_round=use is Use.VALUE):
            return False
        finish = self.rewritten(query)
        by_key = {each.source for each in walk(finish) if isinstance(each, Select) and _reads_by_key(each)}
        if any(isinstance(each, Scan) and each.table.rows > MOST_READ and each not in by_key for each in walk(finish)):
            return False
        return (use is Use.VALUE and is_plain(query)) or self.partial_rows(finish) <= MOST_ROWS

    def ask(self, question: Select) -> Answer | None:
        """The rows of a select that may be asked, or None if they are too many. Raises Unanswered."""
        if (key := renumbered(question, count(1))) not in self._answers:  # Candidates number their relations apart.
            statement = self._as_records(self.rewritten(question), len(question.outputs))
            if key not in self.inputs.answers and len(self.inputs.answers) < _MOST_QUESTIONS:
                raise Unanswered(key, statement)
            records = self.inputs.answers.get(key)
            self._answers[key] = self._answer(question, statement, records) if records else None
        return self._answers[key]

    def _as_records(self, query: Query, width: int) -> Select:
        """A select of each row as one binary record, after a TRUE. If there is none, NULLs show the columns' types."""
        rows, marked, alone = (next(self.ids) for _ in range(3))
        columns = (Ref(rows, position(number + 1)) for number in range(width))
        limited = Select((TRUE, *columns), Derived(rows, query, width), tail=Tail(limit=Number(str(MOST_ROWS + 1))))
        source = Join(JoinKind.LEFT, Derived(alone, Select(()), 0), Derived(marked, limited, width + 1))
        # Beside a NULL, a domain's value takes its base type.
        fields = (Construct(Syntax.COALESCE, (Ref(marked, position(n + 1)), NULL)) for n in range(width + 1))
        return Select((builtin("record_send", Construct(Syntax.ROW, tuple(fields))),), source)

    def _answer(self, question: Select, statement: Query, records: Records) -> Answer | None:
        trace = self.inputs.traced.trace
        if (types := trace.decided("types", (records.number,), _types)) is None:
            return None
        seconds = cost.QUERY + self.seconds(statement) + cost.LISTED_VALUE * len(records.rows) * len(types)
        is_repeatable = _is_repeatable(substitute(question, self.subqueries))
        return Answer(types, records, trace, statement, seconds, is_repeatable)


def gives_default_collation(asked: Node, session_inputs: SessionInputs) -> bool:
    """Whether the texts in an answer have the default collation. `current_user` brings C, but not from a WHERE."""

    def unfiltered(node: Node) -> Node | None:
        return rebuild_below(replace(node, where=()), unfiltered) if isinstance(node, Select) else None

    is_from_name = may_come_from_name(rebuild(asked, unfiltered), session_inputs)
    return not is_from_name and has_default_collation(asked, session_inputs)


def guard_of(answers: Iterable[Answer]) -> Expr | None:
    """A test that is true if the answers that read PostgreSQL's own tables still hold, and otherwise raises."""
    live = (each for each in answers if any(isinstance(node, Scan) for node in walk(each.statement)))
    tests = tuple(Template(_SAME, (each.statement, each.digest())) for each in live)  # type: ignore[arg-type]
    return Template(_OR_RAISE, (Construct(Syntax.AND, tests),)) if tests else None


def guarded(finish: Query, guard: Expr | None) -> Query:
    """Put a guard in the finish's OFFSET, which is evaluated before any row. A WHERE might be optimised away."""
    if guard is None:
        return finish
    offset = Construct(Syntax.CASE, (guard, as_count(finish.tail.offset or Number("0")), NULL))
    return replace(finish, tail=replace(finish.tail, offset=offset))


def _types(records: Records) -> tuple[int, ...] | None:
    """None if the rows are too many."""
    return tuple(each.type_oid for each in _fields(records.rows[0])[1:]) if len(records.rows) <= MOST_ROWS else None


def _rows(records: Records) -> Rows:
    return [row[1:] for row in map(_fields, records.rows) if row[0].data]


def _digest(records: Records) -> list[bytes]:
    return [f"'{records.digest}'".encode()]


def _fields(record: bytes) -> tuple[Constant, ...]:
    reader = Reader(record)
    return tuple(Constant(reader.unsigned(4), reader.value()) for _ in range(reader.unsigned(4)))


def _is_repeatable(root: Node, *, may_round: bool = False) -> bool:
    """Whether no value depends on how ties fall, or on the order of a sum."""
    return not any(_may_vary(node, may_round=may_round) for node in walk(root))


def _may_vary(node: Node, *, may_round: bool) -> bool:
    match node:
        case Select(distinct=(_, *_)) | Select(tail=Tail(limit=Expr()) | Tail(offset=Expr())):
            return not _has_no_ties(node)
        case SetOperation(tail=tail) | Projection(tail=tail):
            return bool(tail.limit or tail.offset)
        case WindowCall(Call(name)):
            return name not in ("rank", "dense_rank")
        case Aggregate(Call("sum" | "avg", (arg,))) if not may_round:
            return not ((type_ := likely_type(arg)) and type_.kind in (Kind.INTEGER, Kind.NUMERIC))
        case Aggregate(Call(name)) if name not in ("count", "min", "max", "bool_and", "bool_or"):
            return not (node.within_group or (may_round and not node.order_by))
    return isinstance(node, Verbatim)


def _has_no_ties(select: Select) -> bool:
    """Whether the rows that a select's ORDER BY leaves tied are all alike."""
    keys = {meant(key.expr, select) for key in select.tail.order_by}
    if keys.issuperset(select.outputs) or _reads_by_key(select):
        return True
    if is_aggregation(select):
        return keys.issuperset(select.group_by)
    if not isinstance(scan := select.source, Scan):
        return False
    present = (column.name for column in scan.table.columns if column.not_null)
    return scan.table.is_unique({name for name in present if Ref(scan.id, name) in keys})


def _reads_by_key(select: Select) -> bool:
    """Whether a select reads one table, and equates a whole unique key of it with constants."""
    if not isinstance(scan := select.source, Scan):
        return False
    pairs = [each.args for each in select.where if isinstance(each, Operator) and each.name == "="]
    fixed = (a for pair in pairs for a, b in (pair, pair[::-1]) if is_constant(b))
    return scan.table.is_unique({each.name for each in fixed if isinstance(each, Ref) and each.relation == scan.id})
