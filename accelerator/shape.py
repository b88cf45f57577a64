"""A statement without its comments, and without its literals too. Tools vary both from one run to the next."""

import re
from typing import NamedTuple

import postgast
from postgast import pg_query_pb2 as pg

_COMMENTS = (pg.SQL_COMMENT, pg.C_COMMENT)
_LITERALS = (pg.ICONST, pg.FCONST, pg.SCONST, pg.USCONST, pg.BCONST, pg.XCONST)
_LISTS = re.compile(rb"\?(?: ?, ?\?)+")


class Spelling(NamedTuple):
    bare: bytes  # It means the same as the statement.
    shape: str


def spelling(sql: bytes) -> Spelling:
    """A text that cannot be read is its own, with no shape."""
    try:
        tokens = postgast.scan(sql.decode()).tokens
    except (postgast.PgQueryError, UnicodeError):
        return Spelling(sql, "")
    bare: list[bytes] = []
    shape: list[bytes] = []
    end = 0
    for token in tokens:
        if (kind := token.token) not in _COMMENTS:
            start = token.start
            gap, text = b" " if start > end and bare else b"", sql[start : (end := token.end)]
            bare += gap, text
            shape += gap, b"?" if kind in _LITERALS else text
    # Where the lexer has looked ahead, as after U&'...', a token's end cannot be trusted.
    is_plain = b"u&" not in sql.lower()
    return Spelling(b"".join(bare) if is_plain else sql, _LISTS.sub(b"?, ...", b"".join(shape)).decode() * is_plain)
