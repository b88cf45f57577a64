"""How one cache lies in the engine. Plans rest on a layout, so upkeep replaces it rather than changes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from rewriter.lower import Lowering
from rewriter.needs import Answers
from rewriter.scalars import BOOLEAN, SCALE, Form, Scalar, Stored
from rewriter.tree import Ref, refs
from rewriter.wide_table import Census, Shape, WideTable
from store.blueprint import Blueprint
from store.dialect import CAPABILITIES
from store.dictionary import Coded, Dictionary
from store.mirror import Mirror


class Part(Enum):
    VALUE = auto()
    SCALE = auto()


class Output(NamedTuple):
    """A column of the wide table. In its SQL, each role's mirror is named r0, r1 and so on."""

    sql: str
    role: int
    column: str | None = None  # Of the role's table. None for the flag of whether the role matched.
    part: Part = Part.VALUE


@dataclass(slots=True)
class _Columns:
    outputs: dict[str, Output] = field(default_factory=dict)
    stored: dict[Ref, Stored] = field(default_factory=dict)
    flags: dict[int, Stored] = field(default_factory=dict)

    def add(self, label: str, output: Output, form: Form) -> Stored:
        """Under a name that is readable in EXPLAIN CACHE and safe in the engine."""
        name = re.sub(r"[^a-z0-9]+", "_", label.lower())
        while name in self.outputs:
            name += "_"
        self.outputs[name] = output
        return Stored(name, form)


@dataclass(frozen=True, eq=False)
class Layout:
    name: str  # Of the cache.
    table: str  # In the engine. Its dictionaries and scratch tables are named after it.
    blueprint: Blueprint
    mirrors: Mapping[int, Mirror]  # By OID.
    answers: Answers  # The constants in the cache's filter.
    dictionaries: Mapping[Ref, Dictionary] = field(default_factory=dict)
    census: tuple[Census, ...] = ()
    rows: int = 0  # Roughly.

    @property
    def shape(self) -> Shape:
        return self.blueprint.shape

    @property
    def outputs(self) -> Mapping[str, Output]:
        return self._columns.outputs

    @cached_property
    def identity(self) -> dict[str, str]:
        """For each column that identifies a fact in its mirror, the one that does here."""
        by_sql = {output.sql: name for name, output in self.outputs.items()}
        return {name: by_sql[f"r0.{name}"] for name in self.mirror(0).identity}

    @cached_property
    def wide(self) -> WideTable:
        return replace(self._unfiltered, filter=tuple(filter(None, self.conditions)))

    @cached_property
    def conditions(self) -> tuple[Scalar | None, ...]:
        """Those of the cache's filter, where the engine can evaluate them."""
        return tuple(map(Lowering(self._unfiltered.value, self.answers, CAPABILITIES).lower, self.shape.conditions))

    @property
    def notes(self) -> tuple[str, ...]:
        return self.blueprint.notes + tuple(
            f"The condition on {', '.join(sorted(map(self.shape.describe, refs(condition)))) or 'no column'} leaves no "
            "rows out of the cache, as only PostgreSQL can evaluate it; each query's own conditions apply on top."
            for condition, term in zip(self.shape.conditions, self.conditions, strict=True)
            if term is None
        )

    def mirror(self, role: int) -> Mirror:
        return self.mirrors[self.shape.roles[role].table.oid]

    def source(self, column: Ref) -> Stored:
        return self.mirror(column.relation).stored[column.name]

    def column_sql(self, column: Ref) -> str:
        return f"r{column.relation}.{self.source(column).name}"

    def matched_sql(self, role: int) -> str:
        return f"r{role}.present IS NOT NULL"

    @cached_property
    def _unfiltered(self) -> WideTable:
        stored, flags = self._columns.stored, self._columns.flags
        distinct = {each.name: self.mirror(column.relation).distinct[column.name] for column, each in stored.items()}
        catalog = self.blueprint.catalog
        return WideTable(
            self.name, self.table, self.shape, catalog, stored, flags, (), self.census, distinct, self.rows
        )

    @cached_property
    def _columns(self) -> _Columns:
        columns = _Columns()
        joined_on = {column for role in self.shape.roles for pair in role.link for column in pair}
        for column in self.shape.columns:
            label, form = self.shape.describe(column), self.source(column).form
            output = Output(self.column_sql(column), column.relation, column.name)
            if form.shown_scale:
                scale = columns.add(
                    f"{label}_scale", output._replace(sql=f"{output.sql}_scale", part=Part.SCALE), SCALE
                )
                form = replace(form, shown_scale=scale)
            if dictionary := self.dictionaries.get(column):
                code = dictionary.code_sql(output.sql, is_joined_on=column in joined_on)
                name = columns.add(label, output._replace(sql=code), form).name
                columns.stored[column] = Coded(name, form, dictionary)
            else:
                columns.stored[column] = columns.add(label, output, form)
        for index, role in enumerate(self.shape.roles):
            if not role.required:
                columns.flags[index] = columns.add(
                    f"{role.name}_matched", Output(self.matched_sql(index), index), BOOLEAN
                )
        held = {output.sql for output in columns.outputs.values()}
        for name in self.mirror(0).identity or ["present"] * (not held):
            if f"r0.{name}" not in held:
                columns.add("row", Output(f"r0.{name}", 0), BOOLEAN)
        return columns
