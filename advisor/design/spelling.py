"""Names as a person would write them in a statement to paste, and digests for texts that must not be stored."""

import re
from collections.abc import Container, Sequence
from hashlib import sha256

import postgast
from postgast import pg_query_pb2 as pg

from catalog.tables import Table, quote_identifier
from rewriter.logical.deparse import render_expression
from rewriter.logical.nodes import Expr, Token
from rewriter.logical.trees import refs, substitute

_MOST_BYTES = 56  # The longest name, before a number is added.


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def identifier(name: str) -> str:
    kinds = (pg.NO_KEYWORD, pg.UNRESERVED_KEYWORD)
    is_plain = re.fullmatch("[a-z_][a-z0-9_]*", name) and postgast.scan(name).tokens[0].keyword_kind in kinds
    return name if is_plain else quote_identifier(name)


def qualified(*names: str) -> str:
    return ".".join(map(identifier, names))


def expression(expr: Expr, roles: Sequence[str]) -> str:
    """An expression over a cache's columns. `roles` has the name of each of their relations."""
    names = {column: Token(qualified(roles[column.relation], column.name)) for column in refs(expr)}
    return render_expression(substitute(expr, names))


def table_name(table: Table) -> str:
    return qualified(table.schema, table.name)


def unused_name(wanted: str, taken: Container[str]) -> str:
    name = wanted = wanted.replace(",", "_").encode()[:_MOST_BYTES].decode(errors="ignore")
    number = 1
    while name in taken:
        name = f"{wanted}_{(number := number + 1)}"
    return name
