"""Filters, grouping keys and aggregates over the columns of one query block."""

from dataclasses import dataclass

from tests.random_world.model import Column, Table
from tests.random_world.types import NUMBERS, Family


@dataclass(frozen=True)
class Field:
    """A column as one query block refers to it."""

    sql: str
    table: Table
    column: Column

    @property
    def family(self):
        return self.column.type.family

    def __str__(self):
        return self.sql


class Expressions:
    """`params` collects the statement's parameters, or is None to write only literals.

    PostgreSQL cannot type a parameter that the statement never mentions, so whatever is made must be used.
    """

    def __init__(self, dice, fields, params):
        self.dice = dice
        self.fields = fields
        self.params = params

    def field(self, *families):
        """A field of one of these families, or of any if none is named. None if there is no such field."""
        fields = [field for field in self.fields if not families or field.family in families]
        return self.dice.choice(fields) if fields else None

    def constant(self, field):
        value = field.table.sample(self.dice, field.column)
        return self.parameter(value) or field.column.type.literal(value)

    def parameter(self, value):
        if self.params is None or self.dice.chance(0.3):
            return None
        self.params.append(value)
        return f"${len(self.params)}"

    def _fill(self, templates, field):
        """One template, with the field for `{x}` and a fresh constant for each `{}`."""
        template = self.dice.weighted(templates)
        return template.format(*(self.constant(field) for _ in range(template.count("{}"))), x=field)

    def condition(self):
        match self.dice.weighted({"strict": 10, "lenient": 4, "or": 2, "not": 1, "columns": 1}):
            case "strict":
                return self._rejecting_null()
            case "lenient":
                return self._accepting_null()
            case "or":
                return f"({self.condition()} OR {self.condition()})"
            case "not":
                return f"NOT ({self.condition()} AND {self.condition()})"
            case "columns":
                field = self.field()
                operator = self.dice.choice(("=", "<>", "<=", ">=", "IS NOT DISTINCT FROM"))
                return f"{field} {operator} {self.field(field.family)}"

    def _rejecting_null(self):
        """Never true of a NULL, so in WHERE it reduces an outer join."""
        field = self.field()
        templates = {
            "{x} = {}": 3,
            "{x} <> {}": 3,
            "{x} >= {}": 3,
            "{x} <= {}": 2,
            "{} > {x}": 1,
            "{x} IN ({}, {}, {})": 2,
            "{x} NOT IN ({}, {})": 1,
            "{x} BETWEEN SYMMETRIC {} AND {}": 0.3,
            "{x} BETWEEN {} AND {}": 0.7,
            "{x} IS NOT NULL": 2,
            "NOT ({x} IS NULL)": 0.5,
        }
        if field.family is Family.BOOLEAN:
            templates = {"{x}": 2, "NOT {x}": 2, "{x} IS TRUE": 1, "{x} = {}": 1}
        elif field.family is Family.TEXT:
            templates |= {"{x} LIKE '%n%'": 1, "{x} NOT LIKE 'a_'": 1}
        return self._fill(templates, field)

    def _accepting_null(self):
        """True of a NULL, or possibly so, although most look as if they were not."""
        templates = {
            "{x} IS NULL": 1,
            "{x} IS DISTINCT FROM {}": 2,
            "({x} = {}) IS NOT TRUE": 1,
            "({x} IS NULL OR {x} >= {})": 2,
            "coalesce({x}, {}) >= {}": 2,
            "CASE WHEN {x} < {} THEN false ELSE true END": 1,
        }
        return self._fill(templates, self.field())

    def key(self):
        """Something to group or order by: its equal values are identical."""
        field = self.field()
        if self.dice.chance(0.8):
            return field.sql
        templates = {"{x} IS NULL": 2, "CASE WHEN {x} >= {} THEN 'high' ELSE 'low' END": 1}
        match field.family:
            case Family.INTEGER:
                templates |= {"{x} % 3": 2, "{x} / 2": 1, "coalesce({x}, 0)": 2}
            case Family.TEXT:
                templates |= {"upper({x})": 2, "length({x})": 1, "coalesce({x}, 'none')": 2}
            case Family.DATE | Family.TIMESTAMP:
                templates |= {"date_trunc('month', {x})": 3, "extract(year FROM {x})": 2}
        return self._fill(templates, field)

    def number(self):
        """Something to add up. Its scale may vary from row to row, so it is never a key."""
        field = self.field(*NUMBERS)
        match self.dice.weighted({"column": 7, "arithmetic": 2, "case": 1, "coalesce": 1}) if field else "case":
            case "column":
                return field.sql
            case "arithmetic" if field.column.name != "bytes":
                other = self.field(*NUMBERS)
                if other.column.name == "bytes" or Family.FLOAT in (field.family, other.family):
                    return f"{field} * 2"  # Anything more could overflow or round.
                return f"{field} {self.dice.choice('+-*')} {other}"
            case "case":
                otherwise = self.dice.choice(("", " ELSE 0"))
                return f"CASE WHEN {self.condition()} THEN {field or 1}{otherwise} END"
            case _:
                return f"coalesce({field}, 1)"

    def aggregate(self):
        """Over any role's columns: a dimension's value counts once for each fact that reaches it."""
        match self.dice.weighted({"rows": 3, "count": 2, "distinct": 2, "sum": 5, "avg": 2, "extreme": 3}):
            case "rows":
                call = self.dice.choice(("count(*)", "count(*)", "count(1)", "sum(1)"))
            case "count":
                call = f"count({self.field()})"
            case "distinct":
                integer = self.field(Family.INTEGER) if self.dice.chance(0.2) else None
                call = f"sum(DISTINCT {integer})" if integer else f"count(DISTINCT {self.field()})"
            case "sum" | "avg" as function:
                call = f"{function}({self.number()})"
            case "extreme":
                field = self.field()
                functions = ("bool_and", "bool_or") if field.family is Family.BOOLEAN else ("min", "max")
                call = f"{self.dice.choice(functions)}({field})"
        if self.dice.chance(0.12):
            call += f" FILTER (WHERE {self.condition()})"
        return call

    def measure(self):
        """An aggregate, or arithmetic over aggregates."""
        match self.dice.weighted({"plain": 18, "ratio": 1, "default": 1}):
            case "plain":
                return self.aggregate()
            case "ratio":
                return f"sum({self.number()}) / nullif(count(*), 0)"
            case "default":
                return f"coalesce(sum({self.number()}), 0) + count(*)"
