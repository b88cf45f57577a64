"""Wrappers around a select: a DECLARE, a COPY, or a string of several statements."""

import re
from typing import NamedTuple

from postgast import pg_query_pb2 as pg

from accelerator.fingerprint import tokens_of
from accelerator.interface import BEGINNING_WORDS, SELECT_WORDS, WRAPPING_WORDS, CopyOut, Cursor, Part, Unwrapped
from rewriter.binder.parse import parse
from rewriter.binder.tokens import scan, statements_in
from rewriter.refusal import Reason, Refusal

MAX_STATEMENTS = 64

_MAX_NAME_BYTES = 63
_ENDING = (b"commit", b"end", b"rollback", b"abort")
# These behave alike in the block that PostgreSQL opens for a string and in one that BEGIN opens.
_ANYWHERE = (*SELECT_WORDS, *WRAPPING_WORDS, b"set", b"reset", b"show", b"fetch", b"move", b"close", b"deallocate")
_IN_A_BLOCK = (b"savepoint", b"release")
_SEES_THE_STRING = re.compile(rb"current_query|statement_timestamp", re.IGNORECASE)
# A string is decoded and lexed once, before any of it runs.
_CHANGES_LEXING = re.compile(rb"client_encoding|conforming_strings|backslash_quote|\b(names|reset)\b", re.IGNORECASE)


class _Token(NamedTuple):
    word: bytes  # In lower case.
    start: int
    end: int


def unwrap(sql: bytes) -> Unwrapped | None:
    """Take the select out of a DECLARE or a COPY. The rest goes to PostgreSQL as written, which judges it."""
    statements = _statements(sql)
    if len(statements) != 1:
        return None
    tokens = statements[0]
    words = [token.word for token in tokens]
    if words[0] == b"declare" and b"for" in words[3:-1]:
        options, select = words[2 : (at := words.index(b"for", 3))], tokens[at + 1]
        if (name := _identifier(sql[tokens[1].start : tokens[1].end])) is None:
            return None
        # Without either option it is up to the plan whether a cursor can go back. Ours always can.
        before = sql[: tokens[1].end] + b" SCROLL" * (b"scroll" not in options) + sql[tokens[1].end : select.start]
        cursor = Cursor(name, options[-2:] == [b"with", b"hold"], before)
        return Unwrapped(sql[select.start : tokens[-1].end], cursor, _characters(sql, select.start))
    if words[0] == b"copy" and (closing := _copied_query_end(words)):
        start, end = tokens[1].end, tokens[closing]
        return Unwrapped(sql[start : end.start], CopyOut(sql[end.end :]), _characters(sql, start))
    return None


def split(sql: bytes, *, in_transaction: bool) -> list[Part]:
    """Split a string of several statements, if running them one by one in a transaction block does just the same."""
    statements = _statements(sql)
    if not 1 < len(statements) <= MAX_STATEMENTS or _SEES_THE_STRING.search(sql):
        return []
    if _CHANGES_LEXING.search(sql) and (b"\\" in sql or not sql.isascii()):
        return []
    in_block = in_transaction or statements[0][0].word in BEGINNING_WORDS
    for tokens in statements:
        words = [token.word for token in tokens]
        if words[0] == b"copy" and not _copied_query_end(words):
            return []
        controls_block = words[0] in BEGINNING_WORDS + _IN_A_BLOCK or (words[0] in _ENDING and tokens is statements[-1])
        if not (words[0] in _ANYWHERE or (in_block and controls_block)):
            return []
    try:
        parse(sql.decode())
    except Refusal as refusal:
        if refusal.reason is not Reason.NOT_A_SELECT:  # After a syntax error anywhere, none of it runs.
            return []
    return [
        Part(sql[first.start : last.end], first.word, _characters(sql, first.start))
        for first, last in ((tokens[0], tokens[-1]) for tokens in statements)
    ]


def parameters_replaced(sql: bytes, replacement: bytes) -> bytes:
    """Put `replacement % n` in the place of each $n."""
    pieces: list[bytes] = []
    end = 0
    for token in scan(sql.decode()):
        if token.token == pg.PARAM:
            pieces += sql[end : token.start], replacement % int(sql[token.start + 1 : token.end])
            end = token.end
    return b"".join([*pieces, sql[end:]])


def _statements(sql: bytes) -> list[list[_Token]]:
    runs = statements_in(tokens_of(sql) or ())
    return [[_Token(sql[each.start : each.end].lower(), each.start, each.end) for each in run] for run in runs]


def _copied_query_end(words: list[bytes]) -> int | None:
    """Find where the parenthesis closes, if the words are COPY (query) TO STDOUT."""
    depth = 0
    for at, word in enumerate(words[1:], 1):
        if not (depth := depth + (word == b"(") - (word == b")")):
            return at if at > 2 and words[at + 1 : at + 3] == [b"to", b"stdout"] else None
    return None


def _identifier(text: bytes) -> bytes | None:
    name = text[1:-1].replace(b'""', b'"') if text.startswith(b'"') else text.lower()
    return name if 0 < len(name) <= _MAX_NAME_BYTES else None


def _characters(sql: bytes, end: int) -> int:
    return len(sql[:end].decode())
