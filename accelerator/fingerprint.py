"""A statement's fingerprint: its text without comments or literals, which tools vary from one run to the next."""

import re
from collections.abc import Hashable
from itertools import accumulate, islice
from typing import NamedTuple

import postgast
from postgast import pg_query_pb2 as pg

from rewriter.binder.parse import is_slow_to_scan
from rewriter.binder.tokens import COMMENTS, scan

_LITERALS = (pg.ICONST, pg.FCONST, pg.SCONST, pg.BCONST, pg.XCONST)
_LISTS = re.compile(rb"\0\d+(?: ?, ?\0\d+)+")
_MARKS = re.compile(rb"\0\d+")
# A plain literal is in single quotes, or in digits with at most a point. No other may be opened.
_PLAIN_LITERAL = re.compile(rb"('[^']*+(?:''[^']*+)*+'|(?<![\w$.])(?:\d++\.\d++|\d{1,18}+)(?![\w.]))")
_STRING, _INTEGER, _BIGINT, _DECIMAL = range(4)  # Their kinds. A number's decides its type.
_QUOTE, _POINT = b"'."
_MOST_TEMPLATES = 512


class Fingerprint(NamedTuple):
    template: bytes  # With only the kind of each literal.
    literals: tuple[bytes, ...]

    @property
    def key(self) -> Hashable:
        """What statements must share to be parsed alike. The parser may refuse a literal that is not plain."""
        return self.template, *[x for x in self.literals if x[0] != _QUOTE and not x.replace(b".", b"").isdigit()]

    @property
    def shape(self) -> str:
        """The template as people read it: a ? for each literal, and alike for lists of any length."""
        return _MARKS.sub(b"?", _LISTS.sub(b"?, ...", self.template)).decode()


def tokens_of(sql: bytes) -> list[pg.ScanToken] | None:
    """Return a text's tokens without its comments. None if the lexer fails on it, or must not be given it."""
    if b"u&" in sql.lower():  # The lexer looks ahead after U&'...', and then a token's end cannot be trusted.
        return None
    try:
        if is_slow_to_scan(source := sql.decode()):
            return None
        return scan(source)
    except (postgast.PgQueryError, UnicodeError):
        return None


def fingerprint(sql: bytes) -> Fingerprint | None:
    if (tokens := tokens_of(sql)) is None:
        return None
    template: list[bytes] = []
    literals, end = [], 0
    for token in tokens:
        kind, start = token.token, token.start
        gap, text = b" " if start > end and template else b"", sql[start : (end := token.end)]
        if kind in _LITERALS:
            literals.append(text)
            text = b"\0%d" % (_kind(text) if _PLAIN_LITERAL.fullmatch(text) else kind)
        template += gap, text
    return Fingerprint(b"".join(template), tuple(literals))


def slots_of(sql: bytes) -> dict[int, int]:
    """For where each plain literal starts in a text, its place among all the literals."""
    literals = enumerate(token for token in tokens_of(sql) or () if token.token in _LITERALS)
    return {token.start: slot for slot, token in literals if _PLAIN_LITERAL.fullmatch(sql[token.start : token.end])}


class Fingerprinter:
    """Fingerprints a text without the lexer if it is an earlier one but for plain literals, each of the same kind.

    What stands between the literals is then the same, and so are its tokens.
    """

    def __init__(self) -> None:
        self._templates: dict[Hashable, bytes] = {}

    def fingerprint(self, sql: bytes) -> Fingerprint | None:
        pieces = _PLAIN_LITERAL.split(sql)
        literals = tuple(pieces[1::2])
        key = *pieces[::2], *map(_kind, literals)
        if (template := self._templates.get(key)) is not None:
            sql.decode()  # It raises unless the new literals are UTF-8.
            return Fingerprint(template, literals)
        printed, starts = fingerprint(sql), islice(accumulate(map(len, pieces)), 0, 2 * len(literals), 2)
        if printed and printed.literals == literals and list(slots_of(sql)) == list(starts):
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
            self._templates[key] = printed.template
        return printed


def without_literals(sql: bytes) -> str:
    """Blank the literals of a statement that parses but has no fingerprint, by where its tokens start."""
    tokens = postgast.scan(sql.decode()).tokens
    ends = [*(token.start for token in tokens[1:]), len(sql)]
    kept = ((token, end) for token, end in zip(tokens, ends, strict=True) if token.token not in COMMENTS)
    texts = (b"?" if token.token in (*_LITERALS, pg.USCONST) else sql[token.start : end].strip() for token, end in kept)
    return b" ".join(texts).decode()


def _kind(plain: bytes) -> int:
    if plain[0] == _QUOTE:
        return _STRING
    return _DECIMAL if _POINT in plain else _INTEGER if int(plain) < 1 << 31 else _BIGINT
