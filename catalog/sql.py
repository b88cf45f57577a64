"""Our own SQL, for a session whose search_path is not ours."""

import re

_OPERATOR = re.compile(r"('(?:[^']|'')*')| (=|<>|>|\+|-|/) ")


def with_builtin_operators(sql: str) -> str:
    """They then all have one precedence, so the text must have its own parentheses."""
    return _OPERATOR.sub(lambda found: found[1] or f" OPERATOR(pg_catalog.{found[2]}) ", sql)
