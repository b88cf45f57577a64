"""Parsing with PostgreSQL's own grammar, and listing the names whose meaning only the client's session knows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import postgast
from google.protobuf.message import DecodeError, Message
from postgast import pg_query_pb2 as pg

from catalog.tables import quote_identifier
from rewriter.binder.grammar import FUNCTIONS_TURNED_SYNTAX, check_names, check_string, check_tokens
from rewriter.refusal import Reason, Refusal, unsupported

# libpg_query recurses once per level of nesting without checking its stack. Each level takes at least
# one token that is neither a constant nor a comma, so bounding those bounds the depth.
MAX_STRUCTURAL_TOKENS = 5_000
_FLAT_TOKENS = {pg.ICONST, pg.FCONST, pg.SCONST, pg.PARAM, pg.ASCII_44}
_MAX_TOKENS = 50_000  # Reading a list of constants takes seconds from here on.
# PostgreSQL's lexer reads to the end of such a run for each comment or sign in it, which takes quadratic time.
_LONG_RUN = re.compile(r"(?<![-+*/<>=~!@#%^&|`?])[-+*/<>=~!@#%^&|`?]{1000}")

# IN, BETWEEN, USING, NULLIF and CASE look these up by name too.
IMPLIED_OPERATORS = ("=", "<>", "<", "<=", ">", ">=")
# PostgreSQL turns these literals into times when it parses a statement, not when it runs it.
_MOMENTS = re.compile(r"\b(now|today|tomorrow|yesterday)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    """A parsed select, and the names to look up before it can be bound."""

    tree: pg.SelectStmt
    relations: tuple[str, ...]  # As to_regclass takes them, in the order of the text.
    functions: tuple[str, ...]
    operators: tuple[str, ...]
    cast_types: tuple[str, ...]
    schemas: tuple[str, ...]  # That qualify a function.
    disguised: tuple[str, ...]  # Names that are calls only if a user has such a function, as the f of `(x).f` is.
    names_a_moment: bool  # If prepared earlier, it may mean another time than its text does now.

    def with_views(self, views: Iterable["Statement"]) -> "Statement":
        """The statement, with the functions, operators and types that its views name added to its own."""
        each = [self, *views]
        return replace(
            self,
            functions=_sorted({name for one in each for name in one.functions}),
            operators=_sorted({name for one in each for name in one.operators}),
            cast_types=_sorted({name for one in each for name in one.cast_types}),
            schemas=_sorted({name for one in each for name in one.schemas}),
            disguised=_sorted({name for one in each for name in one.disguised}),
        )


def parse(sql: str) -> Statement:
    """Parse a single SELECT that neither writes nor locks. Anything else raises a Refusal."""
    try:
        _check_size(sql)
        check_tokens(sql)
        statements = postgast.parse(sql).stmts
    except postgast.PgQueryError as error:
        raise Refusal(Reason.ERROR, f"The statement does not parse: {error.message}.") from error
    except UnicodeError as error:  # The lexer's complaint can quote half a character.
        raise Refusal(Reason.ERROR, "The statement does not parse.") from error
    except DecodeError as error:
        raise unsupported("Nesting this deep") from error
    if len(statements) > 1:
        check_string(sql, messages_in(*statements))
    if len(statements) != 1 or not statements[0].stmt.HasField("select_stmt"):
        raise Refusal(Reason.NOT_A_SELECT, "Only a single SELECT can be answered from a cache.")

    tree = statements[0].stmt.select_stmt
    relations, operators, schemas = [], set(IMPLIED_OPERATORS), set()
    functions, casts, disguised, names_a_moment = set(), set(), set[str](), False
    for node in (nodes := list(messages_in(tree))):
        if isinstance(node, pg.RangeVar):
            relations.append((node.location, relation_name(node)))
        elif isinstance(node, pg.FuncCall):
            *qualifier, name = strings(node.funcname)
            functions.add(name)
            schemas.update(qualifier[-1:])
        elif isinstance(node, pg.TypeName):
            casts.add(strings(node.names)[-1])
        elif isinstance(node, pg.A_Expr | pg.SubLink):
            names = strings(node.name if isinstance(node, pg.A_Expr) else node.oper_name)[-1:]
            operators.update(name for name in names if "BETWEEN" not in name)  # It stands for the implied ones.
        elif isinstance(node, pg.A_Const) and node.HasField("sval"):
            names_a_moment |= is_moment(node.sval.sval)
        elif isinstance(node, pg.A_Indirection):
            disguised.update(filter(None, strings(node.indirection)))
        elif type(node).__name__ in FUNCTIONS_TURNED_SYNTAX:
            disguised.update(FUNCTIONS_TURNED_SYNTAX[type(node).__name__])
        elif isinstance(node, pg.LockingClause | pg.IntoClause) or (
            isinstance(node, pg.CommonTableExpr) and not node.ctequery.HasField("select_stmt")
        ):
            raise Refusal(Reason.NOT_A_SELECT, "The statement writes or locks rows.")
    check_names(nodes)
    return Statement(
        tree,
        tuple(dict.fromkeys(name for _, name in sorted(relations))),
        _sorted(functions),
        _sorted(operators),
        _sorted(casts),
        _sorted(schemas),
        _sorted(disguised),
        names_a_moment,
    )


def messages_in(*roots: Message) -> Iterator[Message]:
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        for field, value in node.ListFields():
            if field.message_type is not None:
                stack += (value,) if isinstance(value, Message) else value


def functions_in(*roots: Message) -> set[str]:
    return {strings(node.funcname)[-1] for node in messages_in(*roots) if isinstance(node, pg.FuncCall)}


def is_slow_to_scan(sql: str) -> bool:
    """Whether the text would take the lexer quadratic time. The lexer cannot be interrupted."""
    return _LONG_RUN.search(sql) is not None


def _check_size(sql: str) -> None:
    if is_slow_to_scan(sql):
        raise unsupported("A run of operator characters this long")
    if len(sql) > MAX_STRUCTURAL_TOKENS:
        tokens = postgast.scan(sql).tokens
        if len(tokens) > _MAX_TOKENS or sum(each.token not in _FLAT_TOKENS for each in tokens) > MAX_STRUCTURAL_TOKENS:
            raise unsupported("A statement this long")


def is_moment(literal: str) -> bool:
    """Whether a literal may be read as a time relative to the present, such as 'today'."""
    return _MOMENTS.search(literal) is not None


def _sorted(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names))


def strings(nodes: Iterable[pg.Node]) -> list[str]:
    return [node.string.sval for node in nodes]


def dotted(parts: Iterable[str]) -> str:
    return ".".join(quote_identifier(part) for part in parts if part)


def relation_name(node: pg.RangeVar) -> str:
    return dotted((node.catalogname, node.schemaname, node.relname))
