"""Which functions and operators a cached statement may use. Each call is judged by the overloads that it may mean."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from catalog.routines import IMMUTABLE, VOLATILE, Overload
from catalog.tables import quote_identifier
from rewriter.binder.grammar import FUNCTIONS_TURNED_KEYWORDS
from rewriter.binder.parse import IMPLIED_OPERATORS, Statement
from rewriter.binder.routines.inference import AnyCall, Inference, operator_of, split_operator
from rewriter.binder.routines.overloads import Overloads, fitting
from rewriter.binder.routines.volatile import HARMLESS, pinned
from rewriter.logical.nodes import Aggregate, Call, Named, Node, Operator, Query, SetCall, Verbatim
from rewriter.logical.trees import rebuild, rebuild_below, walk
from rewriter.refusal import Reason, Refusal

# Marked STABLE, but they see the statement, the transaction, how a value is stored, or other tables.
_OBSERVERS = re.compile(r"pg_.*|txid_.*|statement_timestamp|.*_to_xml.*")


@dataclass(frozen=True, slots=True)
class Effects:
    """What running a statement may do besides reading its tables."""

    user_routines: frozenset[str] = frozenset()  # A call by one of these names may not be to the built-in function.
    may_read_tables: bool = False
    is_volatile: bool = False
    user_casts: frozenset[tuple[int, int]] = frozenset()  # By source and target: the casts that may run a user's code.


def checked(
    statement: Statement,
    query: Query,
    overloads: Overloads,
    volatility: Callable[[Overload], str],
    optional: Iterable[str],
) -> tuple[Query, Effects]:
    """Raise a Refusal unless each function and operator may be evaluated once per group, not once per row.

    The `optional` functions are judged only where the tree calls them: they have been inlined, say.
    """
    check = _Check(overloads, Inference(overloads, query, overloads.parameter_types), volatility, seen=set(optional))
    check.tree(query, statement)
    check.unbound(statement)
    query = pinned(statement, query, check.volatile) if check.volatile else query
    casts = frozenset((cast.source, cast.target) for cast in overloads.routines.casts)
    effects = Effects(frozenset(check.user_routines), check.may_read_tables, bool(check.volatile), casts)
    return check.respelled(query), effects


def respelled(query: Query, overloads: Overloads) -> tuple[Query, Effects]:
    """Add the schema where a user's routine shares a name with a built-in one, and it is sure which is meant.

    A call of the built-in function then stays one for the rewriter, and the user's operator matches no proof.
    Nothing is refused, and the effects only list the names that may be a user's.
    """
    inference = Inference(overloads, query, overloads.parameter_types)
    possible = [each for node in walk(query) for each in inference.routines(node)]
    return _Check(overloads, inference).respelled(query), Effects(frozenset(each.name for each in _users(possible)))


@dataclass(slots=True)
class _Check:
    overloads: Overloads
    inference: Inference
    volatility: Callable[[Overload], str] = attrgetter("volatility")
    user_routines: set[str] = field(default_factory=set)
    may_read_tables: bool = False
    volatile: list[Call] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)

    def tree(self, root: Node, statement: Statement) -> None:
        done: set[int] = set()
        series = {id(node.call) for node in walk(root) if isinstance(node, SetCall)}
        for node in walk(root):
            if isinstance(node, AnyCall) and id(node) not in done:
                done.add(id(call := node if isinstance(node, Call) else node.call))
                if call.name in statement.functions:  # Any other is the binder's own.
                    self._function(node, call, is_series=id(call) in series)
            elif spelled := operator_of(node):
                self._operator(node, spelled)
            elif isinstance(node, Verbatim):
                self._as_written(node.routines)

    def unbound(self, statement: Statement) -> None:
        """Judge by their names alone the casts, and what the text has but the tree does not."""
        for name in (each for each in statement.functions if each not in self.seen):
            schemas = (None, *statement.schemas)
            possible = [each for schema in schemas for each in self.overloads.visible(name, schema)]
            self._judge(name, possible, is_series=True)
        for name in statement.disguised:
            for each in self.overloads.visible(name):
                if each.user_defined or each.volatility == VOLATILE or each.returns_set or _observes(name, [each]):
                    raise Refusal(Reason.SHADOWED_NAME, f'"{name}" may be a function, though not written as a call.')
        for name in (each for each in statement.operators if each not in (*self.seen, *IMPLIED_OPERATORS)):
            self._judge(name, self.overloads.visible(name, is_operator=True))
        for cast in self.overloads.routines.casts:
            if cast.volatility != IMMUTABLE and (cast.is_implicit or cast.target_name in statement.cast_types):
                self.user_routines.add(name := f"cast to {cast.target_name}")
                self.may_read_tables = True
                if cast.volatility == VOLATILE:
                    raise _volatile(name, is_users=True)

    def respelled(self, query: Query) -> Query:
        def edit(node: Node) -> Node | None:
            if isinstance(node, AnyCall):
                call = node if isinstance(node, Call) else node.call
                is_hidden = _users(self.overloads.visible(call.name)) and not _users(self.inference.routines(node))
                made = replace(rebuild_below(call, edit), schema=call.schema or ("pg_catalog" if is_hidden else None))
                if isinstance(node, Call):
                    return made
                return replace(rebuild_below(replace(node, call=Call("", ())), edit), call=made)
            if isinstance(node, Operator) and (own := self._users_operator(node)):
                return replace(rebuild_below(node, edit), name=f"OPERATOR({quote_identifier(own.schema)}.{own.name})")
            return None

        return rebuild(query, edit) if self.overloads.routines.types else query

    def _as_written(self, names: Iterable[str]) -> None:
        """Judge the routines of a select that stays as it is. No proof rests on them, so only their effects count."""
        for name in names:
            self.seen.add(name)
            if _observes(name, self.overloads.anywhere(name)):
                raise _observer(name)
            for each in (*self.overloads.anywhere(name), *self.overloads.anywhere(name, is_operator=True)):
                if name in FUNCTIONS_TURNED_KEYWORDS and each.user_defined:
                    raise _keyword(name)
                if not (each.is_operator and each.volatility == IMMUTABLE):
                    self._note(name, each)

    def _function(self, node: AnyCall, call: Call, *, is_series: bool) -> None:
        name, possible = call.name, self.inference.routines(node)
        visible = self.overloads.visible(name, call.schema)
        if name in FUNCTIONS_TURNED_KEYWORDS and _users((*visible, *self.overloads.visible(name))):
            raise _keyword(name)
        if call.schema == "pg_catalog" and _users(possible):  # The rewriter takes that schema for proof.
            raise Refusal(Reason.SHADOWED_NAME, f'"{name}" may be a user-defined function in pg_catalog.')
        # The binder has taken it for an aggregate by its name.
        if isinstance(node, Aggregate) and not all(each.is_aggregate for each in possible):
            raise _shadowed(name)
        if name in HARMLESS and possible and not any(each.user_defined for each in possible):
            self.seen.add(name)
            self.volatile.append(call)
            return
        names = [each.name for each in call.args if isinstance(each, Named)]
        has_rivals = isinstance(node, Aggregate) or len(fitting(visible, len(call.args), names)) != 1
        self._judge(name, possible, is_series=is_series, has_rivals=has_rivals)

    def _operator(self, node: Node, spelled: str) -> None:
        schema, name = split_operator(spelled)
        self.seen.add(name)
        visible = self.overloads.visible(name, schema, is_operator=True)
        if not any(each.user_defined for each in visible):
            return
        if isinstance(node, Operator) and (own := self._users_operator(node)):
            self._note(name, own)
            return
        self._judge(name, self.inference.routines(node))

    def _users_operator(self, node: Operator) -> Overload | None:
        """The user's operator that a node is sure to mean, if it would otherwise pass for a built-in one.

        The binder has relied on `=` for USING, and a domain's values travel as its base type.
        """
        if node.name == "=" or not any(
            each.user_defined for each in self.overloads.anywhere(node.name, is_operator=True)
        ):
            return None
        (given,) = self.inference.operands(node)
        found = [each.overload for each in self.inference.operators(node.name, given)]
        if len(found) != 1 or None in given or not (own := found[0]).user_defined or own.takes_domain:
            return None
        is_plain = self.overloads.base(own.result) == own.result and not own.returns_set
        return own if is_plain and _passes_for_builtin(own) else None

    def _judge(
        self, name: str, possible: Sequence[Overload], *, is_series: bool = False, has_rivals: bool = True
    ) -> None:
        self.seen.add(name)
        is_operator = not re.search(r"\w", name)
        if not (possible or is_operator) or _observes(name, possible):
            raise _observer(name)
        for each in possible:
            self._note(name, each)
            if each.returns_set and not is_series:
                raise Refusal(Reason.UNSAFE_FUNCTION, f'"{name}" returns a set.')
        # A domain's values travel as its base type, for which another overload might be chosen.
        if any(_passes_for_builtin(each) or (each.takes_domain and has_rivals) for each in _users(possible)):
            raise _shadowed(name)

    def _note(self, name: str, overload: Overload) -> None:
        if (volatility := self.volatility(overload)) == VOLATILE:
            raise _volatile(name, is_users=overload.user_defined and not overload.returns_set)
        if overload.user_defined:
            self.user_routines.add(name)
            self.may_read_tables |= volatility != IMMUTABLE


def _users(overloads: Iterable[Overload]) -> list[Overload]:
    return [each for each in overloads if each.user_defined]


def _passes_for_builtin(overload: Overload) -> bool:
    """Whether the rewriter would assume of a user's aggregate or operator what only PostgreSQL's own promise.

    One for an extension's own base type is safe, as the rewriter does not interpret such values.
    """
    if overload.is_operator and not overload.is_strict:
        return True
    return (overload.is_operator or overload.is_aggregate) and not overload.takes_own_type


def _volatile(name: str, *, is_users: bool) -> Refusal:
    hint = "If it is your function and has no side effects, declare it STABLE." if is_users else None
    return Refusal(Reason.UNSAFE_FUNCTION, f'"{name}" is volatile.', hint)


def _observes(name: str, possible: Iterable[Overload]) -> bool:
    is_pure = name == "pg_input_is_valid" or all(each.volatility == IMMUTABLE for each in possible)
    return _OBSERVERS.fullmatch(name) is not None and not is_pure


def _observer(name: str) -> Refusal:
    return Refusal(Reason.UNSAFE_FUNCTION, f'"{name}" may depend on more than its arguments.')


def _keyword(name: str) -> Refusal:
    return Refusal(Reason.SHADOWED_NAME, f'"{name}" may be a user-defined function or a keyword.')


def _shadowed(name: str) -> Refusal:
    return Refusal(Reason.SHADOWED_NAME, f'"{name}" may be a user-defined aggregate or operator.')
