"""The columns of one engine query, gathered as the finishing query comes to need them."""

from collections.abc import Hashable

from catalog.types import Kind
from rewriter.match import Match
from rewriter.scalars import COUNT, EngineQuery, Measure, Op, Scalar, Value
from rewriter.tree import Call, Construct, Expr, Number, Ref, Syntax, refs


def builtin(name: str, *args: Expr) -> Call:
    return Call(name, args, "pg_catalog")


class PartialRows:
    def __init__(self, match: Match, *, grouped: bool) -> None:
        self.match, self._grouped = match, grouped
        self._outputs: dict[Hashable, Scalar | Measure] = {}
        self._count = Measure(Op.COUNT, (), None, COUNT) if grouped else Value(1, COUNT)

    @property
    def weight(self) -> Expr:
        """How many rows of the join one partial row stands for. A row padded by an outer join is one."""
        count = self.column(self._count)
        return Construct(Syntax.COALESCE, (count, Number("1"))) if self.match.nullable else count

    @property
    def query(self) -> EngineQuery:
        outputs = tuple(self._outputs.values()) or (self._count,)
        return EngineQuery(self.match.cache.table, outputs, self.match.filter, self._grouped)

    def lower(self, expr: Expr) -> Scalar | None:
        return self.match.roles.lowering.lower(expr) if self.match.covers(refs(expr)) else None

    def column(self, output: Scalar | Measure, identity: Hashable = None) -> Ref:
        self._outputs.setdefault((identity, output), output)
        return Ref(self.match.partial.id, f"c{list(self._outputs).index((identity, output)) + 1}")

    def key(self, expr: Expr, value: Scalar) -> Expr:
        """Two expressions stay two columns even if always equal, since ROLLUP blanks them separately."""
        shown = value.form.shown_scale if value.form.kind is Kind.NUMERIC else None
        return self.with_scale(self.column(value, expr), shown)

    def with_scale(self, number: Expr, shown_scale: Scalar | Measure | None) -> Expr:
        """The engine holds a column at its largest scale. Rounding to a value's own only drops zeros."""
        return builtin("round", number, self.column(shown_scale)) if shown_scale else number
