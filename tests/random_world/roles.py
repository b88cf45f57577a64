"""Trees of joins. A node is a role: one use of a table, reached by one path."""

from dataclasses import dataclass, field
from enum import Enum

from tests.random_world.model import Column, Table

MAX_JOINED_ROWS = 8_000


class Join(Enum):
    """As written with the role on the right, and the role it hangs from on the left."""

    INNER = "JOIN"
    LEFT = "LEFT JOIN"
    RIGHT = "RIGHT JOIN"
    FULL = "FULL JOIN"

    @property
    def mirror(self):
        return {Join.LEFT: Join.RIGHT, Join.RIGHT: Join.LEFT}.get(self, self)


@dataclass(eq=False)
class Role:
    """In a list of roles the root is first, and each other comes after the one it hangs from."""

    table: Table
    above: "Role | None" = None
    on: list[tuple[Column, Column]] = field(default_factory=list)  # (its column above, its own)
    join: Join = Join.INNER
    also_on: str | None = None  # A further ON condition.
    alias: str = ""
    original: "Role | None" = None  # In a query, the role of the cache that this one copies.

    def sql(self, column):
        return f"{self.alias}.{column.name}"


def towards_parent(role, link):
    return Role(link.parent, role, list(zip(link.columns, link.parent.key, strict=True)))


def towards_children(role, link):
    return Role(link.child, role, list(zip(link.parent.key, link.columns, strict=True)))


def parents(schema, roles):
    """Every role that a link leads to and the tree lacks."""
    found = [towards_parent(role, link) for role in roles for link in schema.links_from(role.table)]
    return [new for new in found if not any(_same_join(new, role) for role in roles)]


def fan_outs(schema, roles):
    """Every role that may repeat the rows above it: a link walked backwards, or a shared attribute."""
    found = [towards_children(role, link) for role in roles for link in schema.links_to(role.table)]
    return found + [
        Role(table, role, [(column, other)])
        for role in roles
        for table in schema.tables[1:]
        for column in role.table.columns
        for other in table.columns
        if table is not role.table and column.name == other.name in ("grade", "qty", "name", "code")
    ]


def joined_rows(roles):
    """Roughly how many rows the join has."""
    rows = len(roles[0].table.rows) or 1
    for role in roles[1:]:
        rows *= max(len(role.table.rows) / role.table.distinct([own for _, own in role.on]), 1)
    return max(rows, *(len(role.table.rows) for role in roles))


def name_roles(dice, roles):
    """Aliases are drawn afresh for each statement, so they say nothing about which roles correspond."""
    tables = [role.table for role in roles]
    by_table_name = dice.chance(0.25)
    for role, letter in zip(roles, dice.sample("abcdefghijklmnop", len(roles)), strict=True):
        role.alias = role.table.name if by_table_name and tables.count(role.table) == 1 else letter


def _same_join(a, b):
    return (a.table, a.above, a.on) == (b.table, b.above, b.on)
