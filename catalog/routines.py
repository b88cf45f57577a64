"""Functions and operators, by name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Routine:
    """All the functions or operators of one name that a session can see, since any might be the one called."""

    name: str
    aggregate: bool = False
    volatile: bool = False
    returns_set: bool = False
    user_defined: bool = False
    shadowing: bool = False  # A user's might be chosen where the rewriter assumes the built-in one.
    may_read_tables: bool = False
