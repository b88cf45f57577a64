"""A schema as plain data: what is declared, what is really so, and the SQL that builds it."""

from dataclasses import dataclass, field
from enum import Enum

from tests.random_world.types import Type


class Uniqueness(Enum):
    """How a table declares its key. Only the first two prove that a join finds at most one row."""

    PRIMARY_KEY = "ALTER TABLE {table} ADD PRIMARY KEY ({key})"
    UNIQUE = "ALTER TABLE {table} ADD UNIQUE ({key})"
    DEFERRABLE = "ALTER TABLE {table} ADD UNIQUE ({key}) DEFERRABLE"
    PARTIAL = "CREATE UNIQUE INDEX ON {table} ({key}) WHERE is_current"
    PLAIN_INDEX = "CREATE INDEX ON {table} ({key})"
    UNDECLARED = ""

    @property
    def is_enforced(self):
        return self in (Uniqueness.PRIMARY_KEY, Uniqueness.UNIQUE)


class Reference(Enum):
    """How a link is declared."""

    VALID = "ALTER TABLE {child} ADD FOREIGN KEY ({columns}) REFERENCES {parent} ({key})"
    NOT_VALID = VALID + " NOT VALID"
    DEFERRABLE = VALID + " DEFERRABLE INITIALLY DEFERRED"
    UNDECLARED = ""


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    nullable: bool = False

    def definition(self):
        return f"{self.name} {self.type.sql}{'' if self.nullable else ' NOT NULL'}"


@dataclass(eq=False)
class Table:
    name: str
    size: int  # About how many rows it gets.
    key: list[Column]
    key_types: list[tuple[Type, ...]]  # For each key column, the types that can refer to it.
    uniqueness: Uniqueness
    columns: list[Column]  # The key's among them.
    twin: "Table | None" = None  # An earlier table whose key values this one shares.
    rows: list[dict[Column, int | None]] = field(default_factory=list)  # n stands for type.spell(n).

    def sample(self, dice, column):
        """A value that the column holds, if it holds any, so that a filter on it finds rows."""
        held = [row[column] for row in self.rows if row[column] is not None]
        return column.type.spell(dice.value(held or [1]))

    def distinct(self, columns):
        held = {tuple(row[column] for column in columns) for row in self.rows}
        spelled = {tuple(c.type.spell(n) for c, n in zip(columns, ns, strict=True)) for ns in held if None not in ns}
        return len(spelled) or 1

    def definition(self):
        yield f"CREATE TABLE {self.name} ({', '.join(column.definition() for column in self.columns)})"
        if self.uniqueness.value:
            yield self.uniqueness.value.format(table=self.name, key=_names(self.key))

    def insert(self):
        def literal(column, n):
            return column.type.literal(None if n is None else column.type.spell(n))

        rows = (", ".join(literal(column, row[column]) for column in self.columns) for row in self.rows)
        return f"INSERT INTO {self.name} VALUES " + ", ".join(f"({row})" for row in rows)


@dataclass(eq=False)
class Link:
    """The child's columns are meant to hold keys of the parent, declared or not, truthfully or not."""

    child: Table
    columns: list[Column]
    parent: Table
    reference: Reference
    has_orphans: bool

    def definition(self):
        return self.reference.value.format(
            child=self.child.name,
            columns=_names(self.columns),
            parent=self.parent.name,
            key=_names(self.parent.key),
        )


@dataclass
class Schema:
    tables: list[Table] = field(default_factory=list)  # The first is the main fact.
    links: list[Link] = field(default_factory=list)

    def links_from(self, table):
        return [link for link in self.links if link.child is table]

    def links_to(self, table):
        return [link for link in self.links if link.parent is table]

    def statements(self):
        for table in self.tables:
            yield from table.definition()
        yield from (link.definition() for link in self.links if link.reference.value)
        # Foreign and deferrable keys are checked by triggers, which a replica does not fire.
        yield "SET session_replication_role = replica"
        yield from (table.insert() for table in self.tables if table.rows)
        yield "RESET session_replication_role"


def _names(columns):
    return ", ".join(column.name for column in columns)
