"""Cache definitions: the only thing in the data directory that cannot be rebuilt."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

FORMAT = 1


class DataDirectoryError(Exception):
    """The data directory cannot be used. The message is one line, for the operator."""


class Definition(BaseModel):
    """What CREATE CACHE said. Names are resolved anew at each build, so a table can be swapped by rename."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    select: str | None = None
    fact: str | None = None  # The table of FOR TABLE, quoted.
    cluster_by: tuple[tuple[str, ...], ...] = ()  # Each a column, or a role and a column.
    settings: dict[str, str] = {}  # The creator's search_path and the like, under which the text is read.
    enabled: bool = True

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.select is None) == (self.fact is None):
            raise ValueError("a cache has either a select or a fact")
        return self


class _Header(BaseModel):
    format: int


class _Document(_Header):
    caches: list[Definition]


class DataDirectory:
    """A directory held by one process. The kernel releases the lock however that process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "caches.json"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise DataDirectoryError(f'cannot use data directory "{path}": {error.strerror}') from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            holder = os.read(self._lock, 20).decode(errors="replace").strip()
            os.close(self._lock)
            raise DataDirectoryError(
                f'data directory "{path}" is in use by another pgwide (process {holder})'
            ) from error
        os.ftruncate(self._lock, 0)
        os.write(self._lock, f"{os.getpid()}\n".encode())

    def close(self) -> None:
        os.close(self._lock)

    def load(self) -> list[Definition]:
        """A file that cannot be read stops the proxy, so that it is never overwritten."""
        try:
            text = self._file.read_text(encoding="utf-8-sig")
            if (found := _Header.model_validate_json(text).format) != FORMAT:
                raise DataDirectoryError(
                    f'"{self._file}" has format {found} and this pgwide reads format {FORMAT}: upgrade pgwide'
                )
            return _Document.model_validate_json(text).caches
        except FileNotFoundError:
            return []
        except ValidationError as error:
            problem = error.errors()[0]
            place = "".join(f"{part}: " for part in problem["loc"])
            raise DataDirectoryError(f'cannot read "{self._file}": {place}{problem["msg"]}') from error
        except (OSError, UnicodeError) as error:
            raise DataDirectoryError(f'cannot read "{self._file}": {error}') from error

    def save(self, definitions: Iterable[Definition]) -> None:
        """Replace the file atomically and durably: a crash leaves the old one or the new one."""
        document = _Document(format=FORMAT, caches=list(definitions))
        scratch = self._file.with_suffix(".new")
        with scratch.open("w", encoding="utf-8") as file:
            file.write(document.model_dump_json(indent=2, exclude_none=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self._file)
        directory = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
