"""Caches that the settings declare.

They are never written to the data directory, so the settings stay the one place that defines them: a changed
statement is built anew at the next start, and a removed one is gone. What users stored by SQL is never replaced.
"""

import logging
from collections.abc import Sequence

from catalog.definitions import Definition
from proxy.config.settings import StartupError
from proxy.worker.command_syntax import ParsedCommand, parse_commands
from store.postgres.connections import Upstream

log = logging.getLogger(__name__)

_OPENING = "SHOW CACHES;"
_ONLY_CREATE = "only CREATE CACHE statements may be declared"


def parse_declarations(texts: Sequence[str]) -> tuple[Definition, ...]:
    """The CREATE CACHE statements in these texts. Raises StartupError."""
    found: dict[str, Definition] = {}
    for text in texts:
        for command in _commands(text):
            if command.definition is None:
                raise _invalid(_ONLY_CREATE)
            if command.name in found:
                raise _invalid(f'cache "{command.name}" is declared twice')
            found[command.name] = command.definition
    return tuple(found.values())


def _invalid(problem: str) -> StartupError:
    return StartupError(f"invalid caches: {problem}")


def _commands(text: str) -> list[ParsedCommand]:
    """Parse a text after an opening command, as the parser leaves one that opens otherwise to PostgreSQL."""
    first, *commands = parse_commands((_OPENING + text).encode(errors="replace"))
    if error := first.error:
        line = (_OPENING + text)[: error.position].count("\n") + 1
        is_foreign = error.message.startswith("cache commands cannot share")
        problem = _ONLY_CREATE if is_foreign else f"{error.message}. {error.detail or error.hint or ''}"
        raise _invalid(f"line {line}: {problem}" if error.position else problem)
    return commands


async def in_force(
    declared: Sequence[Definition], stored: Sequence[Definition], upstream: Upstream
) -> list[Definition]:
    """The declared caches whose names are free. Each means what it would if the service role had typed it."""
    taken = {definition.name for definition in stored}
    for name in sorted(taken.intersection(definition.name for definition in declared)):
        log.warning('the declaration of cache "%s" is ignored, as one was created by SQL: DROP CACHE and restart', name)
    free = [definition for definition in declared if definition.name not in taken]
    settings = await upstream.usual_settings() if free else {}
    return [definition.model_copy(update={"settings": settings}) for definition in free]
