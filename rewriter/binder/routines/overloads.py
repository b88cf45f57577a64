"""Choosing among the functions or operators of one name, by the rules of "Type Conversion" in PostgreSQL's manual.

An argument's type may be unknown to us, and some coercions are not modelled. So the result is every overload that
PostgreSQL may have chosen. It has accepted the statement, so if there is just one, it is that one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from catalog.routines import Overload, Routines
from catalog.types import TEXT, VARCHAR

UNTYPED = 705  # The type `unknown`, of a quoted literal or a NULL. None is for a type that we cannot tell.
_STRING, _PSEUDO = "S", "p"
_ANY_VALUE = ("any", "anyelement", "anycompatible")
_ANY_OF_TYPTYPE = {"anyenum": "e", "anyrange": "r", "anymultirange": "m"}
_ANY_OF_TYPTYPE |= {"anycompatiblerange": "r", "anycompatiblemultirange": "m", "record": "c"}

Types = Sequence[int | None]


class Candidate(NamedTuple):
    overload: Overload
    places: tuple[int, ...]  # For each argument of the call, the index of its parameter.
    types: tuple[int, ...]  # And the type that it must be given.


class Overloads:
    """The functions and operators that names mean under one search path."""

    def __init__(self, routines: Routines, path: Sequence[str], parameter_types: Types = ()) -> None:
        self.routines, self.parameter_types = routines, parameter_types
        self._path = [schema for schema in path if not schema.startswith("pg_temp_")]  # That is not searched for them.
        self._named: dict[tuple[str, bool], list[Overload]] = defaultdict(list)
        for each in routines.overloads:
            self._named[each.name, each.is_operator].append(each)
        self._visible: dict[tuple[str, str | None, bool], list[Overload]] = {}
        self._chosen: dict[Hashable, list[Candidate]] = {}
        self.sees_builtin_types = list(path[:1]) == ["pg_catalog"]
        spellings = ("pg_catalog.{}", '"pg_catalog"."{}"', *(['"{}"'] * self.sees_builtin_types))
        builtin = {oid: facts.name for oid, facts in routines.types.items() if facts.is_builtin}
        self.type_names: Mapping[str, int] = {
            each.format(name): oid for oid, name in builtin.items() for each in spellings
        }

    def within(self, function: Overload) -> "Overloads":
        """The same, for the body of a function, in which `$1` is its first parameter."""
        inner = copy(self)
        inner.parameter_types = [None if self.is_pseudo(each) else each for each in function.parameters]
        return inner

    def anywhere(self, name: str, *, is_operator: bool = False) -> list[Overload]:
        return self._named.get((name, is_operator), [])

    def visible(self, name: str, schema: str | None = None, *, is_operator: bool = False) -> list[Overload]:
        """Those of a name in a schema or on the path, in the order in which they are found."""
        if (key := (name, schema, is_operator)) not in self._visible:
            path, named = [schema] if schema else self._path, self.anywhere(name, is_operator=is_operator)
            self._visible[key] = [each for searched in dict.fromkeys(path) for each in named if each.schema == searched]
        return self._visible[key]

    def reachable(self, schemas: Iterable[str]) -> list[Overload]:
        """All those on the path, or in one of the schemas that a statement names."""
        searched = {*self._path, *schemas}
        return [each for each in self.routines.overloads if each.schema in searched]

    def choose(
        self, name: str, schema: str | None, given: Types, names: Sequence[str] = (), *, is_operator: bool = False
    ) -> list[Candidate]:
        """Which of the visible overloads may be meant for arguments of these types. `names` are of the last ones."""
        if (key := (name, schema, is_operator, tuple(given), tuple(names))) not in self._chosen:
            self._chosen[key] = self._among(self.visible(name, schema, is_operator=is_operator), given, names)
        return self._chosen[key]

    def _among(self, overloads: Sequence[Overload], given: Types, names: Sequence[str]) -> list[Candidate]:
        found = fitting(overloads, len(given), names)
        for exact in self._exact_signatures(given, is_operator=any(each.is_operator for each in overloads)):
            if matches := [each for each in found if each.types == exact]:
                return matches
        if len(given) == 1 and any(each.is_type_name for each in overloads):
            return []
        verdicts = [(each, self._accepts(each.types, given)) for each in found]
        possible = [each for each, verdict in verdicts if verdict is not False]
        known = [self.base(each) for each in given if each and each in self.routines.types]
        if len(possible) < 2 or len(known) < len(given) or any(verdict is None for _, verdict in verdicts):
            return possible
        return self._best(possible, known)

    def base(self, type_: int) -> int:
        facts = self.routines.types.get(type_)
        return self.base(facts.base) if facts and facts.base else type_

    def is_pseudo(self, type_: int) -> bool:
        return (facts := self.routines.types.get(type_)) is not None and facts.typtype == _PSEUDO

    def coerces(self, source: int | None, target: int) -> bool | None:
        """Whether a value becomes another type with no cast in the text. None if that cannot be told."""
        if source in (target, UNTYPED):
            return True
        types = self.routines.types
        if source is None or not (had := types.get(self.base(source))) or had.typtype == _PSEUDO:
            return None
        pair = self.base(source), self.base(target)
        if pair[0] == pair[1] or pair in self.routines.implicit_casts:
            return True
        if not (wanted := types.get(pair[1])):  # A table's row type, an array of one, or a type newer than our list.
            return None
        if wanted.typtype != _PSEUDO:
            return None if had.element and wanted.element else False
        if wanted.name in _ANY_VALUE:
            return True
        if wanted.name in ("anyarray", "anycompatiblearray", "anynonarray", "anycompatiblenonarray"):
            return bool(had.element) != ("nonarray" in wanted.name)
        if wanted.name in _ANY_OF_TYPTYPE:
            return had.typtype == _ANY_OF_TYPTYPE[wanted.name] and (source == pair[0] or None)
        return None

    def assigns(self, source: int, target: int) -> bool:
        """Whether PostgreSQL's own casts are sure to convert a value by assignment, as a function's result is."""
        routines = self.routines
        if not routines.is_plain(source) or any((x.source, x.target) == (source, target) for x in routines.casts):
            return False
        is_printed = target in (TEXT.oid, VARCHAR.oid) and routines.types[source].category != _STRING
        return is_printed or bool(self.coerces(source, target)) or (source, target) in routines.assignment_casts

    def _exact_signatures(self, given: Types, *, is_operator: bool) -> list[tuple[int | None, ...]]:
        """An untyped operand is first taken to be like the other one, or like that one's base type."""
        if is_operator and len(given) == 2 and given.count(UNTYPED) == 1:
            other = given[given[0] == UNTYPED]
            return [] if other is None else [(other, other), (self.base(other),) * 2]
        return [tuple(given)]

    def _accepts(self, wanted: Sequence[int], given: Types) -> bool | None:
        verdicts = {self.coerces(source, target) for source, target in zip(given, wanted, strict=True)}
        tied = [
            target
            for source, target in zip(given, wanted, strict=True)
            if source != UNTYPED and self.is_pseudo(target) and self.routines.types[target].name != "any"
        ]
        is_enum_untold = not tied and self.type_names.get("pg_catalog.anyenum") in wanted
        return False if False in verdicts else None if None in verdicts or len(tied) > 1 or is_enum_untold else True

    def _best(self, found: list[Candidate], given: Sequence[int]) -> list[Candidate]:
        """Keep the most exact matches, then the most preferred types, then what takes untyped literals as strings."""
        types = self.routines.types
        if not all(type_ in types for each in found for type_ in each.types):
            return found

        def is_preferred(source: int, target: int) -> bool:
            return types[target].is_preferred and types[target].category == types[source].category

        def merit(candidate: Candidate) -> tuple[int, int]:
            pairs = [pair for pair in zip(given, candidate.types, strict=True) if pair[0] != UNTYPED]
            return sum(a == b for a, b in pairs), sum(a == b or is_preferred(a, b) for a, b in pairs)

        most = max(map(merit, found))
        kept = found = [each for each in found if merit(each) == most]
        for at in (at for at, type_ in enumerate(given) if type_ == UNTYPED):
            taken = [types[each.types[at]] for each in found]
            categories = {each.category for each in taken}
            if _STRING not in categories and len(categories) > 1:
                return found
            category = _STRING if _STRING in categories else categories.pop()
            preferred = any(each.is_preferred for each in taken if each.category == category)
            wanted = {oid for each in found if types[oid := each.types[at]].category == category}
            kept = [
                each for each in kept if each.types[at] in wanted and types[each.types[at]].is_preferred == preferred
            ]
        return kept or found


def fitting(overloads: Iterable[Overload], count: int, names: Sequence[str] = ()) -> list[Candidate]:
    """The overloads that take this many arguments, less those that one in an earlier schema hides."""
    found: list[Candidate] = []
    first: dict[tuple[int, ...], str] = {}
    for overload in overloads:
        if (places := _places(overload, count, names)) is not None:
            last = len(overload.parameters) - 1
            types = tuple((at == last and overload.variadic) or overload.parameters[at] for at in places)
            if first.setdefault(types, overload.schema) == overload.schema:
                found.append(Candidate(overload, places, types))
    return found


def _places(overload: Overload, count: int, names: Sequence[str]) -> tuple[int, ...] | None:
    size = len(overload.parameters)
    if overload.variadic and count >= size and not names:
        return tuple(min(at, size - 1) for at in range(count))
    if count > size or not set(names) <= set(overload.parameter_names):
        return None
    places = (*range(count - len(names)), *map(overload.parameter_names.index, names))
    is_complete = set(range(size - overload.defaults)) <= set(places)
    return places if is_complete and len(set(places)) == count else None
