"""Building a wide table from mirrors, and counting what the proofs about it rest on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from catalog.tables import quote_identifier
from catalog.types import Kind
from rewriter.laws import references_back
from rewriter.lower import Lowering
from rewriter.needs import Answers
from rewriter.scalars import BOOLEAN, SCALE, Form, Stored
from rewriter.tree import Ref, refs
from rewriter.wide_table import Census, Shape, WideTable
from store.blueprint import Blueprint
from store.dialect import key_sql, scalar_sql, to_text
from store.dictionary import MAX_VALUE_LENGTH, MAX_VALUES, Coded, Dictionary
from store.engine import Engine
from store.mirror import Mirror


async def derive(
    engine: Engine,
    name: str,
    table: str,
    blueprint: Blueprint,
    mirrors: Mapping[int, Mirror],
    answers: Answers,
) -> tuple[WideTable, list[str]]:
    """The wide table, and a note for each condition that could not narrow it. `mirrors` are by OID."""
    shape = blueprint.shape
    joins = _Joins(shape, mirrors, engine.capabilities.decimal_digits, {})
    for number, column in enumerate(shape.columns):
        if dictionary := await _dictionary(engine, joins, column, f"{table}_{number}"):
            joins.dictionaries[column] = dictionary
    outputs = _Outputs()
    stored: dict[Ref, Stored] = {}
    for column in shape.columns:
        label, form = shape.describe(column), joins.form(column)
        if form.shown_scale:
            form = replace(form, shown_scale=outputs.add(f"{label}_scale", f"{joins.column(column)}_scale", SCALE))
        if dictionary := joins.dictionaries.get(column):
            stored[column] = Coded(outputs.add(label, f"{joins.column(column)}_code", form).name, form, dictionary)
        else:
            stored[column] = outputs.add(label, joins.column(column), form)
    flags = {
        index: outputs.add(f"{role.name}_matched", joins.matched(index), BOOLEAN)
        for index, role in enumerate(shape.roles)
        if not role.required
    }
    distinct = {each.name: joins.mirror(column.relation).distinct[column.name] for column, each in stored.items()}
    wide = WideTable(name, table, shape, blueprint.catalog, stored, flags, (), (), distinct, 0)

    lowering = Lowering(wide.value, answers, engine.capabilities)
    lowered = {condition: lowering.lower(condition) for condition in shape.conditions}
    terms = tuple(filter(None, lowered.values()))
    notes = [
        f"The condition on {', '.join(sorted(map(shape.describe, refs(condition)))) or 'no column'} leaves no rows "
        "out of the cache, as only PostgreSQL can evaluate it; each query's own conditions apply on top."
        for condition, term in lowered.items()
        if term is None
    ]
    where = f" WHERE {' AND '.join(map(scalar_sql, terms))}" if terms else ""
    order = ", ".join(key_sql(stored[column]) for column in shape.cluster_by)
    ((rows,),) = await engine.execute(
        f"CREATE TABLE {table} AS FROM (SELECT {outputs.sql} FROM {joins.sql(as_defined=True)}){where}"
        + (f" ORDER BY {order}" if order else "")
    )
    await engine.execute("CHECKPOINT store")
    census = [await _census(engine, joins, blueprint, index) for index in range(1, len(shape.roles))]
    return replace(wide, filter=terms, census=(Census(), *census), rows=rows), notes


class _Outputs:
    """The wide table's columns, under names that are readable in EXPLAIN CACHE and safe in the engine."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}

    def add(self, label: str, sql: str, form: Form) -> Stored:
        name = re.sub(r"[^a-z0-9]+", "_", label.lower())
        while name in self._sources:
            name += "_"
        self._sources[name] = sql
        return Stored(name, form)

    @property
    def sql(self) -> str:
        return ", ".join(f"{sql} AS {quote_identifier(name)}" for name, sql in self._sources.items()) or "r0.present"


@dataclass(frozen=True, slots=True)
class _Joins:
    shape: Shape
    mirrors: Mapping[int, Mirror]
    max_digits: int
    dictionaries: dict[Ref, Dictionary]

    def mirror(self, role: int) -> Mirror:
        return self.mirrors[self.shape.roles[role].table.oid]

    def source(self, column: Ref) -> Stored:
        return self.mirror(column.relation).stored[column.name]

    def form(self, column: Ref) -> Form:
        return self.source(column).form

    def column(self, column: Ref) -> str:
        return f"r{column.relation}.{self.source(column).name}"

    def matched(self, role: int) -> str:
        return f"r{role}.present IS NOT NULL"

    def table(self, role: int) -> str:
        """Values are coded before the join, once for each of the role's own rows."""
        codes = "".join(
            f", {self.column(column)}::{dictionary.type_name} AS {self.source(column).name}_code"
            for column, dictionary in self.dictionaries.items()
            if column.relation == role
        )
        return f"(SELECT *{codes} FROM {self.mirror(role).name} r{role}) r{role}"

    def on(self, role: int) -> str:
        link = self.shape.roles[role].link
        return " AND ".join(f"{self.key(source, own)} = {self.key(own, source)}" for source, own in link)

    def sql(self, roles: set[int] | None = None, *, as_defined: bool = False) -> str:
        joins = (
            f" {'' if as_defined and role.required else 'LEFT '}JOIN {self.table(index)} ON {self.on(index)}"
            for index, role in enumerate(self.shape.roles)
            if index and (roles is None or index in roles)
        )
        return self.table(0) + "".join(joins)

    def key(self, column: Ref, partner: Ref) -> str:
        """The column, in a form that equals its partner's exactly where PostgreSQL's `=` is true."""
        sql, forms = self.column(column), (self.form(column), self.form(partner))
        kind = forms[0].type.kind
        if kind is Kind.CHAR:
            return f"rtrim({sql}, ' ')"
        digits = max(form.digits - form.scale for form in forms) + max(form.scale for form in forms)
        if not any(form.as_text for form in forms) and digits <= self.max_digits:
            scale = max(form.scale for form in forms)
            return f"{sql}::DECIMAL({self.max_digits}, {scale})" if forms[0].scale != forms[1].scale else sql
        text = to_text(sql, forms[0])
        if kind is not Kind.NUMERIC:
            return text
        return rf"regexp_replace(regexp_replace({text}, '\.0*$|(\.\d*[1-9])0+$', '\1'), '^(-?)0+', '\1')"


async def _dictionary(engine: Engine, joins: _Joins, column: Ref, type_name: str) -> Dictionary | None:
    mirror, value = joins.mirror(column.relation), joins.column(column)
    is_text = joins.form(column).kind in (Kind.TEXT, Kind.CHAR, Kind.ENUM)
    if not is_text or not 0 < mirror.distinct[column.name] <= MAX_VALUES:
        return None
    rows = f"FROM {mirror.name} r{column.relation} WHERE {value} IS NOT NULL"
    ((longest,),) = await engine.execute(f"SELECT max(length({value})) {rows}")
    if longest > MAX_VALUE_LENGTH:
        return None
    clustering = [joins.column(each) for each in joins.shape.cluster_by if each.relation == column.relation]
    order = ", ".join([*(f"min({each})" for each in clustering), value])
    ((values,),) = await engine.execute(
        f"CREATE TYPE {type_name} AS ENUM (SELECT {value} {rows} GROUP BY {value} ORDER BY {order});"
        f"SELECT enum_range(NULL::{type_name})"
    )
    return Dictionary(type_name, tuple(values))


async def _census(engine: Engine, joins: _Joins, blueprint: Blueprint, index: int) -> Census:
    shape = blueprint.shape
    link = shape.roles[index].link
    keys = [joins.key(own, source) for source, own in link]
    reached = " AND ".join(joins.matched(source.relation) for source, _ in link)
    key_is_set = " AND ".join(f"{joins.column(source)} IS NOT NULL" for source, _ in link)
    unreferenced = "NULL"
    if references_back(blueprint.catalog, shape, index):
        unreferenced = f"(SELECT count(*) FROM {joins.table(index)} ANTI JOIN {joins.table(0)} ON {joins.on(index)})"
    ((repeated,),) = await engine.execute(
        f"SELECT count(*) FROM (SELECT 1 FROM {joins.table(index)} "
        f"WHERE {' AND '.join(f'{key} IS NOT NULL' for key in keys)} GROUP BY {', '.join(keys)} HAVING count(*) > 1)"
    )
    (counts,) = await engine.execute(
        f"SELECT count(*), count(*) FILTER ({key_is_set}), {unreferenced} FROM {joins.sql(shape.ancestry(index))} "
        f"WHERE {reached} AND NOT ({joins.matched(index)})"
    )
    return Census(repeated, *counts)
