"""Random caches: `FOR TABLE`, or a join with perhaps a filter, and a projection or a grouping."""

from dataclasses import dataclass, replace

from tests.random_world.from_clause import write_from
from tests.random_world.groupings import Grouping, random_grouping
from tests.random_world.model import Column, Reference
from tests.random_world.roles import (
    MAX_JOINED_ROWS,
    Join,
    Role,
    fan_outs,
    joined_rows,
    name_roles,
    parents,
    towards_parent,
)
from tests.random_world.types import Family

MAX_ROLES = 6
# Each implies some of the others and not the rest, for the same constant or for another.
RESTRICTIONS = (
    "{column} >= {value}",
    "{column} > {value}",
    "{column} <= {value}",
    "{column} <> {value}",
    "{column} = {value}",
    "{column} IN ({value}, {other})",
    "{column} IS NOT NULL",
    "({column} IS NULL OR {column} >= {value})",
)


@dataclass(frozen=True)
class Restriction:
    """A cache's filter, in parts, so that a query can repeat it or vary it."""

    role: Role
    column: Column
    template: str
    value: str
    other: str

    def sql(self, role):
        literal = self.column.type.literal
        return self.template.format(column=role.sql(self.column), value=literal(self.value), other=literal(self.other))


@dataclass
class Cache:
    name: str
    sql: str
    columns: dict[Role, list[Column]]  # What it holds of each role, root first.
    restriction: Restriction | None = None
    grouping: Grouping | None = None

    @property
    def roles(self):
        return list(self.columns)

    @property
    def select(self):
        return self.sql.partition(" AS ")[2]


def random_cache(dice, schema, name):
    referring = [table for table in schema.tables if schema.links_from(table)]
    root = Role(schema.tables[0] if dice.chance(0.85) else dice.choice(referring))
    return _for_table(schema, root, name) if dice.chance(0.25) else _as_select(dice, schema, root, name)


def _for_table(schema, root, name):
    """The roles are only a guide for queries: the nearest of those that declared keys reach."""
    roles = [root]
    for role in roles:  # Breadth first: the list grows as it is walked.
        for link in schema.links_from(role.table):
            if link.reference is not Reference.UNDECLARED and len(roles) < MAX_ROLES:
                roles.append(replace(towards_parent(role, link), join=Join.LEFT))
    columns = {role: role.table.columns for role in roles}
    return Cache(name, f"CREATE CACHE {name} FOR TABLE {root.table.name}", columns)


def _as_select(dice, schema, root, name):
    roles = _random_joins(dice, schema, root)
    source = write_from(dice, roles, reorder=False)
    if grouping := random_grouping(dice, roles) if dice.chance(0.45) else None:
        columns, select_list, names = grouping.columns, grouping.select_list, []
    else:
        columns, select_list, names = _projection(dice, roles, source)
    restriction = _random_restriction(dice, roles) if dice.chance(0.3) else None
    conditions = source.conditions + ([restriction.sql(restriction.role)] if restriction else [])

    sql = f"CREATE CACHE {name}"
    unambiguous = [column for column in names if names.count(column) == 1]
    if unambiguous and dice.chance(0.4):
        sql += f" CLUSTER BY ({', '.join(dice.some(unambiguous, 1, 2))})"
    sql += f" AS SELECT {select_list} FROM {source.sql}"
    if conditions:
        sql += f" WHERE {' AND '.join(conditions)}"
    return Cache(name, sql + (grouping.clause if grouping else ""), columns, restriction, grouping)


def _random_joins(dice, schema, root):
    roles = [root]
    for _ in range(dice.randint(1, MAX_ROLES - 2)):
        roles += dice.some(parents(schema, roles), 1, 1)
    if dice.chance(0.15):
        roles += dice.some(fan_outs(schema, roles), 1, 1)
    while joined_rows(roles) > MAX_JOINED_ROWS:
        roles.pop()
    left_share = dice.choice((0, 0.4, 1))
    for role in roles[1:]:
        role.join = Join.LEFT if dice.chance(left_share) else Join.INNER
    name_roles(dice, roles)
    return roles


def _projection(dice, roles, source):
    """The columns held of each role, the select list, and its output names."""
    columns = {role: role.table.columns for role in roles}
    if dice.chance(0.25):
        return columns, "*", source.names
    outputs, names = [], []
    for role in roles:
        if dice.chance(0.5):
            outputs.append(f"{role.alias}.*")
        else:
            columns[role] = dice.some(columns[role], 3 if role is roles[0] else 0, len(columns[role]))
            outputs += map(role.sql, columns[role])
        names += [column.name for column in columns[role]]
    return columns, ", ".join(outputs), names


def _random_restriction(dice, roles):
    role = dice.choice(roles) if dice.chance(0.5) else roles[0]
    column = dice.choice([column for column in role.table.columns if column.type.family is not Family.BOOLEAN])
    value, other = (role.table.sample(dice, column) for _ in range(2))
    return Restriction(role, column, dice.choice(RESTRICTIONS), value, other)
