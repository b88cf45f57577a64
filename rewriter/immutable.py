"""The nodes of the logical and the physical trees: values that are hashed once, and compared once with each other."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform


class Immutable:
    __slots__ = ("_hash", "_token")  # Nodes that have the same token have been found equal.
    __match_args__: tuple[Any, ...] = ()


T = TypeVar("T", bound=Immutable)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(class_: type[T]) -> type[T]:
    """Make a frozen dataclass whose hash and equality cost no more for a part that its tree has in many places."""
    made: Any = dataclass(frozen=True, slots=True)(class_)
    hash_fields, compare_fields = made.__hash__, made.__eq__

    def hashed(self: T) -> int:
        known: int | None = getattr(self, "_hash", None)
        if known is None:
            object.__setattr__(self, "_hash", known := int(hash_fields(self)))
        return known

    def equals(self: T, other: object) -> bool:
        if self is other:
            return True
        if type(other) is not type(self) or hash(self) != hash(other):
            return False
        token = getattr(self, "_token", None)
        if token is not None and token is getattr(other, "_token", None):
            return True
        if not compare_fields(self, other):
            return False
        token = token or getattr(other, "_token", None) or object()
        object.__setattr__(self, "_token", token)
        object.__setattr__(other, "_token", token)
        return True

    made.__hash__, made.__eq__ = hashed, equals
    result: type[T] = made
    return result
