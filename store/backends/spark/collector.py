"""Deleting the files that no manifest names and no job is using: superseded, dropped, or left by a crash.

Jobs on any thread pin the directories that they use, under `_pinning`. One `collect` runs at a time. Calls block.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from store.backends.spark.layers import all_layers, in_force, remove_layers
from store.backends.spark.location import Location
from store.engine.sessions import Session


class Collector:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._pins: dict[object, set[str]] = {}  # By job.
        self._pinning = threading.Lock()
        self._removing = threading.Lock()  # Two transactions that delete one record would conflict.
        self._unused: set[str] = set()

    @contextmanager
    def pins(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that pins a directory until the block ends.

        A writer pins a directory before it creates it, and leaves only once its manifest has committed.
        """
        own: set[str] = set()

        def pin(directory: str) -> None:
            with self._pinning:
                own.add(directory)

        with self._pinning:
            self._pins[pin] = own
        try:
            yield pin
        finally:
            with self._pinning:
                del self._pins[pin]

    def drop(self, is_unused: Callable[[str], bool], session: Session) -> None:
        with self._removing:
            for table, layers in all_layers(session).items():
                if is_unused(table):
                    remove_layers(session, layers)

    def collect(self, session: Session) -> None:
        """Delete the directories that are unused twice running: a reader pins one only after reading the manifest."""
        unused = self._location.directories()
        with self._pinning:
            unused = unused.difference(*self._pins.values())
        with self._removing:
            for layers in all_layers(session).values():
                kept = in_force(layers)
                remove_layers(session, (each for each in layers if each not in kept))
                unused -= {files.directory for each in kept for files in each.files}
        due, self._unused, failure = unused & self._unused, unused, None
        for directory in due:
            try:
                self._location.delete(directory)
            except OSError as error:
                failure = error
        if failure:
            raise failure
