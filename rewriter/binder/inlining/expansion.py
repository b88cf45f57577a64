"""A function's body, bound with its parameters left open, and then filled with the arguments of one call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from catalog.routines import Overload
from catalog.types import TEXT
from rewriter.binder.inlining.coercion import as_declared
from rewriter.binder.inlining.folding import folded, text_of, without_idle_filters
from rewriter.binder.routines.bodies import ParsedBody
from rewriter.binder.routines.checks import Effects
from rewriter.binder.routines.inference import DEFAULT_COLLATION, Inference
from rewriter.binder.routines.overloads import Candidate, Overloads
from rewriter.logical.nodes import (
    FALSE,
    NULL,
    TRUE,
    Aggregate,
    Call,
    Cast,
    Collate,
    Construct,
    Derived,
    Expr,
    FromItem,
    Join,
    Literal,
    Named,
    Node,
    Parameter,
    Query,
    Ref,
    Select,
    String,
    Syntax,
    Tail,
    WindowCall,
)
from rewriter.logical.trees import (
    N,
    aggregates,
    contains,
    free_relations,
    group_keys,
    has_grouping_sets,
    is_constant,
    leaves,
    substitute,
    uncast,
    walk,
)
from rewriter.refusal import unsupported


@dataclass(frozen=True, slots=True)
class Argument:
    written: Expr
    value: Expr  # Converted to its parameter's type.
    may_be_null: bool

    @property
    def may_raise(self) -> bool:
        """Whether an error is lost if it is not evaluated. Aggregates and literals are evaluated in any case."""
        expr = self.written
        while isinstance(expr, Collate) or (isinstance(expr, Cast) and isinstance(expr.arg, Parameter)):
            expr = expr.arg
        if isinstance(expr, Ref | Parameter | Aggregate | WindowCall):
            return False
        return contains(Ref | Parameter | Query | Call, expr)


@dataclass(frozen=True, slots=True)
class Expansion:
    """A bound body that is known to have no side effect. `$1` in it is the function's first parameter."""

    function: Overload
    parsed: ParsedBody
    overloads: Overloads  # With the types of those parameters.
    query: Query
    defaults: tuple[Expr | None, ...]
    effects: Effects
    fixed_slots: set[int]  # The statement's literals that must not be opened. Filling adds to them.

    @property
    def has_one_row(self) -> bool:
        query = self.query
        if not isinstance(query, Select) or query.group_by or query.having or query.tail != Tail():
            return False
        return bool(aggregates(query)) or not (query.source or query.where)

    @property
    def has_relations(self) -> bool:
        return any(isinstance(node, FromItem) for node in walk(self.query, *filter(None, self.defaults)))

    def inference(self, tree: Node) -> Inference:
        return Inference(self.overloads, tree, self.overloads.parameter_types)

    def arguments(self, call: Call, candidate: Candidate, caller: Inference) -> list[Argument]:
        """The call's arguments in the order of the parameters, with the defaults for the rest."""
        routines, found = self.overloads.routines, []
        if self.parsed.fields is None:
            raise unsupported("Inlining a function of a domain, a row or any type")
        given = dict(zip(candidate.places, (x.arg if isinstance(x, Named) else x for x in call.args), strict=True))
        for at, declared in enumerate(self.parsed.body.inputs):
            written = given.get(at) or self.defaults[at]
            assert written is not None
            value = as_declared(written, caller.type_of(written), declared, routines)
            # It would become the collation of every parameter.
            collation = routines.types[declared.type].collation
            if collation and not (collation == DEFAULT_COLLATION and caller.has_default_collation(written)):
                raise unsupported("Inlining a call whose argument may have another collation than the default")
            is_literal = isinstance(written, Literal) or written in (TRUE, FALSE) or _is_typed_literal(written)
            is_text = declared.type == TEXT.oid and text_of(written)
            may_be_lost = not is_text and any(cast.target == declared.type for cast in routines.casts)
            found.append(Argument(written, value, not is_literal or may_be_lost))
        return found

    def filled(self, tree: N, arguments: Sequence[Argument]) -> N:
        """The body, or one expression of it, with the arguments in the place of the parameters."""
        uses = Counter(node for node in walk(tree) if isinstance(node, Parameter))
        filtering = Counter(_in_conditions(tree)) if isinstance(tree, Query) else uses
        values: dict[Parameter, Expr] = {}
        for number, value in enumerate((each.value for each in arguments), 1):
            parameter = Parameter(number)
            if uses[parameter] != 1 and contains(Query, value):
                raise unsupported("Inlining a call that would repeat or drop a subquery")
            # A literal may be opened only in a filter, and only if no copy of it has been folded away.
            if uses[parameter] != filtering[parameter] or (text_of(value) and uses[parameter] > 1):
                self.fixed_slots.update(x.slot for x in walk(value) if isinstance(x, Literal) and x.slot is not None)
            values[parameter] = value
        _check_places(tree, {parameter for parameter, value in values.items() if not is_constant(value)})
        nulls = [each for each, value in values.items() if uncast(value) == NULL]
        if nulls and all(cast.is_strict for cast in self.overloads.routines.casts):
            tree = without_idle_filters(tree, nulls)
        texts = {each: value for each, value in values.items() if isinstance(value, Cast) and text_of(value)}
        if texts and not any(isinstance(node, Select) and has_grouping_sets(node) for node in walk(tree)):
            tree = substitute(tree, texts)
            tree = folded(tree, self.inference(tree), self.overloads.routines)
        tree = substitute(tree, values)
        if any(_has_outer_aggregate(node) for node in walk(tree) if isinstance(node, Select)):
            raise unsupported("An aggregate of an outer query's columns")
        return tree


def _is_typed_literal(expr: Expr) -> bool:
    return isinstance(expr, Cast) and isinstance(expr.arg, String)


def _has_outer_aggregate(select: Select) -> bool:
    """Folding may leave an aggregate with only an outer query's columns, which would make it that query's."""
    own = {leaf.id for leaf in leaves(select.source)}
    return any(read and own.isdisjoint(read) for read in map(free_relations, aggregates(select)))


def _in_conditions(query: Query) -> Iterator[Parameter]:
    for node in walk(query):
        conditions = node.where if isinstance(node, Select) else node.on if isinstance(node, Join) else ()
        yield from (each for each in walk(*conditions, subqueries=False) if isinstance(each, Parameter))


def _check_places(tree: Node, varying: set[Parameter]) -> None:
    """Refuse to put an argument where it would not mean what the parameter does. `varying` ones are no constants."""
    for node in walk(tree):
        match node:
            case Select() if has_grouping_sets(node):  # A key is blanked wherever it is spelled alike.
                misplaced = {each for each in walk(*group_keys(node.group_by)) if isinstance(each, Parameter)}
            case Construct(Syntax.IN | Syntax.NOT_IN, (_, *items)) if len(items) > 1:  # Constants get one type.
                misplaced = varying.intersection(walk(*items))
            case Derived(shared=True):  # It is run only once.
                misplaced = varying.intersection(walk(node))
            case _:
                continue
        if misplaced:
            raise unsupported("Inlining a body with a parameter in this place")


def null_tests(arguments: Sequence[Argument]) -> tuple[Expr, ...]:
    """The conditions under which a STRICT function is run at all."""
    values = [each.value for each in arguments if each.may_be_null]
    if any(isinstance(node, Query) for node in walk(*values)):
        raise unsupported("Inlining a call that would repeat or drop a subquery")
    return tuple(Construct(Syntax.IS_NOT_NULL, (each,)) for each in values)
