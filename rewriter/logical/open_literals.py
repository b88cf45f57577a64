"""Open literals: those that another statement of the same shape may have otherwise, and still be given the same plan.

A rule sees one as a literal like any other, except that it equals only itself. But to read its value ties the plan to
that value, so no rule can rest on one unnoticed. It is printed as a mark, which `spliced` fills for each statement.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from rewriter.logical.nodes import Literal, Number, String

_MARK = "\ud800"  # No statement has half a character, and a text with one left in it cannot be sent.


class _Open:
    __slots__ = ()
    __match_args__: tuple[Any, ...] = ()
    slot: int
    read: Callable[[int], bytes]

    def __init__(self, slot: int, read: Callable[[int], bytes]) -> None:
        object.__setattr__(self, "slot", slot)
        object.__setattr__(self, "read", read)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return self.slot


class OpenString(_Open, String):
    __slots__ = ("read",)
    slot: int

    @property
    def value(self) -> str:
        return unquoted(self.read(self.slot))


class OpenNumber(_Open, Number):
    __slots__ = ("read",)
    slot: int

    @property
    def text(self) -> str:
        return self.read(self.slot).decode()


OpenLiteral = OpenString | OpenNumber


def unquoted(written: bytes) -> str:
    return written[1:-1].replace(b"''", b"'").decode()


def literal_of(written: bytes) -> Literal:
    """The literal that is written in quotes, or in digits with at most a point."""
    return String(unquoted(written)) if written.startswith(b"'") else Number(written.decode())


def mark(number: int) -> str:
    """What stands in SQL for one of a statement's arguments."""
    return f"{_MARK}{number}{_MARK}"


def marks_in(sql: str) -> tuple[int, ...]:
    return _pieces(sql)[1]


def spliced(sql: str, arguments: Sequence[Any]) -> bytes:
    """SQL with the literal that each of its marks stands for, as the statement wrote it."""
    texts, numbers = _pieces(sql)
    if not numbers:
        return texts[0]
    return texts[0] + b"".join([arguments[number] + text for number, text in zip(numbers, texts[1:], strict=True)])


@lru_cache(2048)
def _pieces(sql: str) -> tuple[tuple[bytes, ...], tuple[int, ...]]:
    pieces = sql.split(_MARK)
    return tuple(each.encode() for each in pieces[::2]), tuple(map(int, pieces[1::2]))
