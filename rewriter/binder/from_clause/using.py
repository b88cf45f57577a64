"""The columns that USING and NATURAL merge."""

from dataclasses import dataclass, replace

from postgast import pg_query_pb2 as pg

from catalog.types import INTEGER_MAX, TIMES, Kind
from rewriter.logical.nodes import Construct, Expr, Ref, Select, Syntax
from rewriter.logical.trees import nodes_of
from rewriter.refusal import unsupported

_ONE_SPELLING = (Kind.INTEGER, Kind.BOOLEAN, Kind.UUID, Kind.ENUM, *TIMES)


@dataclass(frozen=True, slots=True)
class _Unmerged(Expr):
    """A merged column whose value cannot be told. The join is sound as long as nothing reads it."""

    construct: str


def refuse_unmerged(select: Select) -> None:
    for column in nodes_of(_Unmerged, select):
        raise unsupported(column.construct)


def merged_column(join_type: int, left: Expr, right: Expr, are_interchangeable: bool) -> Expr:
    """The column that USING makes of two. Its type is their common type."""
    kept, other = (right, left) if join_type == pg.JOIN_RIGHT else (left, right)
    coalesced = Construct(Syntax.COALESCE, (left, right))
    if join_type == pg.JOIN_FULL:
        return coalesced
    if not (isinstance(kept, Ref) and kept.type and isinstance(other, Ref) and other.type):
        # Which side supplies it depends on both types. The right does only if the result has its type.
        is_right_plain = isinstance(right, Ref) and right.type and right.type.kind in _ONE_SPELLING
        if join_type != pg.JOIN_LEFT and not (are_interchangeable or (join_type == pg.JOIN_INNER and is_right_plain)):
            return _Unmerged("USING on a computed column")
        return coalesced
    if (kept.type.oid, kept.type.domain) == (other.type.oid, other.type.domain):
        if kept.type.typmod == other.type.typmod:
            return kept
        # The result has no length or scale, and an inner join prefers the side that has none either.
        chosen = other if join_type == pg.JOIN_INNER and other.type.typmod == -1 else kept
        return replace(chosen, type=replace(chosen.type or kept.type, typmod=-1))
    if kept.type.kind is other.type.kind is Kind.INTEGER:
        if INTEGER_MAX[kept.type.oid] > INTEGER_MAX[other.type.oid]:
            return kept
        return other if join_type == pg.JOIN_INNER else coalesced
    if kept.type.equal_means_identical(other.type):  # Such as varchar and text: the left's type wins.
        return kept if kept is left and kept.type.collation == other.type.collation else coalesced
    return _Unmerged("USING on columns of different types")  # Either may supply the value.
