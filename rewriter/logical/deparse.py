"""Printing a logical tree as PostgreSQL's SQL. Every operation is in parentheses, and every column is qualified."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from catalog.tables import quote_identifier
from catalog.types import Kind, Type
from rewriter.logical.nodes import (
    GROUPING_SYNTAX,
    NULL,
    Aggregate,
    Call,
    Cast,
    Collate,
    Construct,
    Derived,
    Expr,
    Join,
    Named,
    Node,
    Number,
    Operator,
    Parameter,
    Partial,
    Position,
    Projection,
    Quantified,
    Query,
    Record,
    Recursion,
    Ref,
    Scan,
    Select,
    Series,
    SetCall,
    SetOperation,
    SortKey,
    String,
    Subquery,
    Subscript,
    Syntax,
    Tail,
    Template,
    Token,
    Values,
    Variadic,
    Verbatim,
    Volatile,
    WindowCall,
    WorkingTable,
)
from rewriter.logical.open_literals import OpenNumber, OpenString, mark
from rewriter.logical.trees import free_relations, leaves

_INFIX = (Syntax.AND, Syntax.OR, Syntax.IS_DISTINCT, Syntax.IS_NOT_DISTINCT)


def quote_literal(text: str) -> str:
    """Quote text for a session with standard_conforming_strings on, which the probe checks."""
    return "'" + text.replace("'", "''") + "'"


def escaped(text: str) -> str:
    """A text as a pattern with no holes."""
    return text.replace("{", "{{").replace("}", "}}")


def render_expression(expr: Expr) -> str:
    """The SQL of one expression, as a select list would have it."""
    return render(Select((expr,))).removeprefix("SELECT ")


def render(
    query: Query, partials: Mapping[int, Sequence[Type]] = {}, parameters: int = 0, names: Sequence[str] = ()
) -> str:
    """Print a query. Each column of each partial, in order, is an array parameter after the client's `parameters`."""
    renderer = _Renderer(partials, parameters)
    sql = renderer.query(query, names)
    ctes = ", ".join(f"{name} AS MATERIALIZED ({body})" for name, body in renderer.shared.values())
    return f"WITH {ctes} {sql}" if ctes else sql


class _Renderer:
    def __init__(self, partials: Mapping[int, Sequence[Type]], parameters: int) -> None:
        self.shared: dict[Query, tuple[str, str]] = {}  # Each with its name and its SQL, after those that it reads.
        self._partials = partials
        self._siblings: set[int] = set()  # The items of the FROM clause at hand.
        self._offsets = dict(zip(partials, accumulate(map(len, partials.values()), initial=parameters), strict=False))

    def query(self, query: Query, names: Sequence[str] = ()) -> str:
        if isinstance(query, SetOperation):
            sides = f"({self.query(query.left, names)}) {query.operator} ({self.query(query.right)})"
            return sides + self._tail(query.tail)
        outputs = [self.sql(output) for output in query.outputs]
        for index, name in enumerate(names):
            outputs[index] += f" AS {quote_identifier(name)}"
        sql = "SELECT "
        if query.distinct is not None:
            sql += f"DISTINCT ON ({self._list(query.distinct)}) " if query.distinct else "DISTINCT "
        sql += ", ".join(outputs)
        if query.source:
            around, self._siblings = self._siblings, {leaf.id for leaf in leaves(query.source)}
            sql += f" FROM {self.sql(query.source)}"
            self._siblings = around
        if query.where:
            sql += f" WHERE {self._list(query.where, ' AND ')}"
        if query.group_by:
            items = ", ".join(self._group_item(item, query) for item in query.group_by)
            sql += f" GROUP BY {'DISTINCT ' * query.group_distinct}{items}"
        if query.having:
            sql += f" HAVING {self.sql(query.having)}"
        return sql + self._tail(query.tail)

    def sql(self, node: Node) -> str:
        match node:
            case Ref(relation, name):
                return f"{_alias(relation)}.{quote_identifier(name)}"
            case OpenString() | OpenNumber():
                return mark(node.slot)
            case String(value):
                return quote_literal(value)
            case Number(text):
                return f"({text})" if text.startswith("-") else text
            case Token(sql):
                return sql
            case Parameter(number):
                return f"${number}"
            case Position(number):
                return str(number)
            case Operator(name, (arg,)):
                return f"({name} {self.sql(arg)})"
            case Operator(name, args):
                return f"({self._list(args, f' {name} ')})"
            case Construct():
                return self._construct(node)
            case Quantified(operator, quantifier, value, candidates):
                return f"({self.sql(value)} {operator} {quantifier} ({self.sql(candidates)}))"
            case Cast(arg, type_name):
                return f"CAST({self.sql(arg)} AS {type_name})"
            case Collate(arg, collation):
                return f"({self.sql(arg)} COLLATE {collation})"
            case Subscript(arg, pattern, bounds):
                return f"(({self.sql(arg)}){pattern.format(*map(self.sql, bounds))})"
            case Template(pattern, args):
                return pattern.format(*map(self.sql, args))
            case Record(fields, _, str(type_name)):  # COALESCE keeps a comparison from taking it field by field.
                return f"COALESCE(CAST(ROW({self._list(fields)}) AS {type_name}))"
            case Record(fields, names):
                columns = ", ".join(quote_identifier(name.value) for name in names)
                return f"(SELECT COALESCE(t.*) FROM (SELECT {self._list(fields)}) AS t({columns}))"
            case SortKey(expr, direction):
                return self.sql(expr) + direction
            case Call(_, args):
                return f"{_function(node)}({self._list(args)})"
            case Named(name, arg):
                return f"{quote_identifier(name)} => {self.sql(arg)}"
            case Variadic(arg):
                return f"VARIADIC {self.sql(arg)}"
            case Volatile(call) | SetCall(call):
                return self.sql(call)
            case Aggregate():
                return self._aggregate(node)
            case WindowCall():
                return self._window(node)
            case Subquery(keyword, query):
                return f"{keyword}({self.query(query)})"
            case Select() | SetOperation():
                return self.query(node)
            case Scan(id_, table, _, only):
                return f"{'ONLY ' * only}{table.qualified_name} AS {_alias(id_)}"
            case Derived(id_, query, width, shared):
                columns = f"({_numbered('c', width)})" if width else ""
                lateral = "LATERAL " * bool(len(self._siblings) > 1 and free_relations(query) & self._siblings)
                return (
                    f"{self._shared(query) if shared else f'{lateral}({self.query(query)})'} AS {_alias(id_)}{columns}"
                )
            case Values(id_, rows):
                listed = ", ".join(f"({self._list(row.args)})" for row in rows)
                lateral = "LATERAL " * bool(len(self._siblings) > 1 and free_relations(*rows) & self._siblings)
                return f"{lateral}(VALUES {listed}) AS {_alias(id_)}({_numbered('c', len(rows[0].args))})"
            case Series(id_, _, width):
                return f"{self._series(node)} AS {_alias(id_)}({_numbered('c', width)})"
            case Partial(id_):
                return self._partial(id_)
            case Join(kind, left, right, on):
                return f"({self.sql(left)} {kind.value} JOIN {self.sql(right)} ON {self._list(on, ' AND ') or 'TRUE'})"
        raise TypeError(node)

    def _series(self, node: Series) -> str:
        match node.body:
            case Projection(outputs, source, distinct, tail):
                return f"LATERAL ({self.query(Select(outputs, source, distinct=distinct, tail=tail))})"
            case Recursion(start, step, keeps_duplicates):
                terms = f"({self.query(start)}) UNION{' ALL' * keeps_duplicates} ({self.query(step)})"
                return f"LATERAL (WITH RECURSIVE recursion{node.id} AS ({terms}) TABLE recursion{node.id})"
            case WorkingTable(of):
                return f"recursion{of.relation}"
            case Verbatim(pattern, args):
                return f"LATERAL ({pattern.format(*map(self.sql, args))})"
        return self.sql(node.body)

    def _shared(self, query: Query) -> str:
        if query not in self.shared:
            body = self.query(query)
            self.shared[query] = f"shared{len(self.shared) + 1}", body
        return self.shared[query][0]

    def _list(self, nodes: Iterable[Node], separator: str = ", ") -> str:
        return separator.join(map(self.sql, nodes))

    def _construct(self, node: Construct) -> str:
        word, args = node.syntax.value, node.args
        if node.syntax in _INFIX:
            return f"({self._list(args, f' {word} ')})"
        if word.startswith("IS "):
            return f"({self.sql(args[0])} {word})"
        match node.syntax:
            case Syntax.NOT:
                return f"(NOT {self.sql(args[0])})"
            case Syntax.IN | Syntax.NOT_IN:
                return f"({self.sql(args[0])} {word} ({self._list(args[1:])}))"
            case Syntax.ARRAY:
                return f"ARRAY[{self._list(args)}]"
            case Syntax.CASE | Syntax.CASE_OF:
                subject, args = (f" {self.sql(args[0])}", args[1:]) if node.syntax is Syntax.CASE_OF else ("", args)
                pairs = zip(args[:-1:2], args[1::2], strict=True)
                branches = "".join(f" WHEN {self.sql(when)} THEN {self.sql(then)}" for when, then in pairs)
                return f"CASE{subject}{branches}{'' if args[-1] == NULL else f' ELSE {self.sql(args[-1])}'} END"
        return f"{word}({self._list(args)})"

    def _aggregate(self, node: Aggregate) -> str:
        args = "DISTINCT " * node.distinct + (self._list(node.call.args) or "*" * (not node.within_group))
        order = f"ORDER BY {self._list(node.order_by)}" if node.order_by else ""
        inside = f"({args}) WITHIN GROUP ({order})" if node.within_group else f"({f'{args} {order}'.rstrip()})"
        return _function(node.call) + inside + self._filter(node.filter)

    def _window(self, node: WindowCall) -> str:
        clauses = [
            f"PARTITION BY {self._list(node.partition_by)}" if node.partition_by else "",
            f"ORDER BY {self._list(node.order_by)}" if node.order_by else "",
            node.frame.format(*map(self.sql, node.offsets)),
        ]
        call = f"{_function(node.call)}({'*' if node.star else self._list(node.call.args)})"
        return f"{call}{self._filter(node.filter)} OVER ({' '.join(filter(None, clauses))})"

    def _filter(self, condition: Expr | None) -> str:
        return f" FILTER (WHERE {self.sql(condition)})" if condition else ""

    def _group_item(self, item: Expr, select: Select) -> str:
        if isinstance(item, Construct) and item.syntax in GROUPING_SYNTAX:
            return f"{item.syntax.value}({', '.join(self._group_item(arg, select) for arg in item.args)})"
        # A literal can only be named by position, and a position spares repeating anything else.
        return str(select.outputs.index(item) + 1) if item in select.outputs else self.sql(item)

    def _tail(self, tail: Tail) -> str:
        sql = f" ORDER BY {self._list(tail.order_by)}" if tail.order_by else ""
        if tail.offset:
            sql += f" OFFSET {self.sql(tail.offset)}"
        if tail.limit:
            count = self.sql(tail.limit)
            sql += f" FETCH FIRST ({count}) ROWS WITH TIES" if tail.with_ties else f" LIMIT {count}"
        return sql

    def _partial(self, id_: int) -> str:
        """Print an engine query's rows as a subselect that unnests one array parameter for each column.

        unnest would flatten an array and expand a composite, so those travel as text and are cast. In a select list
        it hands each element on, where in FROM it would first store them all.
        """
        arrays, columns = [], []
        for index, type_ in enumerate(self._partials[id_], 1):
            as_text = type_.kind is Kind.OPAQUE
            element = "pg_catalog.text" if as_text else type_.name
            arrays.append(f"pg_catalog.unnest(${self._offsets[id_] + index}::{element}[])")
            casts = "".join(f"::{name}" for name in (type_.carrier, type_.name) if name and as_text)
            collation = type_.collation.name if type_.collation else None
            if type_.collation and as_text and not collation:  # The type may have another of its own.
                collation = 'pg_catalog."default"'
            columns.append(f"c{index}{casts} COLLATE {collation}" if collation else f"c{index}{casts}")
        names = _numbered("c", len(arrays))
        rows = f"(SELECT {', '.join(arrays)})"
        if ", ".join(columns) != names:
            rows = f"(SELECT {', '.join(columns)} FROM {rows} AS t({names}))"
        return f"{rows} AS {_alias(id_)}({names})"


def _alias(relation: int) -> str:
    return f"r{relation}".replace("-", "_")


def _numbered(prefix: str, count: int) -> str:
    return ", ".join(f"{prefix}{number}" for number in range(1, count + 1))


def _function(call: Call) -> str:
    return ".".join(quote_identifier(part) for part in (call.schema, call.name) if part)
