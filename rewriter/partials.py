"""The columns of one engine query, gathered as the finishing query comes to need them."""

from collections.abc import Hashable
from dataclasses import replace

from rewriter.inputs import Input
from rewriter.measures import ROW_COUNT
from rewriter.scalars import COUNT, EngineQuery, Output, Scalar, Value
from rewriter.tree import Construct, Expr, Number, Ref, Syntax, builtin, position


class PartialRows:
    def __init__(self, id_: int, source: Input, *, grouped: bool) -> None:
        self.id, self.source, self._grouped = id_, source, grouped
        self.split_by: list[Scalar] = []
        self._outputs: dict[Hashable, Output] = {}
        self._count = ROW_COUNT if grouped else Value(1, COUNT)

    @property
    def weight(self) -> Expr:
        """How many rows of the join one partial row stands for. A row padded by an outer join is one."""
        count = self.column(self._count)
        return Construct(Syntax.COALESCE, (count, Number("1"))) if self.source.nullable else count

    @property
    def query(self) -> EngineQuery:
        query = self.source.query(list(self._outputs.values()) or [self._count], grouped=self._grouped)
        return replace(query, split_by=tuple(self.split_by))

    def column(self, output: Output, identity: Hashable = None) -> Expr:
        """Two identities make two columns, even of one value. ROLLUP blanks them separately.

        The engine holds a number at its column's largest scale. Rounding it to its own only drops zeros.
        """
        self._outputs.setdefault((identity, output), output)
        column = Ref(self.id, position(list(self._outputs).index((identity, output)) + 1))
        scale = output.form.shown_scale
        return builtin("round", column, self.column(scale)) if scale else column
