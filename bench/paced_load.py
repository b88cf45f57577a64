"""Small write transactions at a steady rate, from a process of their own so that they cannot delay the reader."""

import multiprocessing
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from multiprocessing.connection import Connection
from random import Random
from typing import Self

from bench.workload import Writes
from bench.writer import Writer, connect_writer

RATE = 200  # Transactions a second.

_MAX_INSERTED_ROWS = 5
_MAX_SECONDS = 3600


class LoadError(Exception):
    pass


@dataclass(frozen=True)
class Written:
    transactions: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.transactions / self.seconds


class PacedLoad:
    """Entering returns once it is writing. It ends when its pipe closes, so it does not outlive this process."""

    def __init__(self, url: str, writes: Writes, places: range, *, with_dimensions: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, self._far_end = context.Pipe()
        self._process = context.Process(target=_write, args=(self._far_end, url, writes, places, with_dimensions))

    def __enter__(self) -> Self:
        self._process.start()
        self._far_end.close()
        self._receive()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join()

    def stop(self) -> Written:
        if self._pipe.poll():
            raise LoadError("the writer stopped before the reads were done")
        self._pipe.send(None)
        return self._receive()

    def _receive(self) -> Written:
        try:
            written: Written = self._pipe.recv()
        except EOFError:
            raise LoadError("the writer failed") from None
        return written


def _write(pipe: Connection, url: str, writes: Writes, places: range, with_dimensions: bool) -> None:
    """Every tenth transaction changes an existing row. One that is late is made up for, as independent users would."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    random, untouched = Random(places.start), cycle(places)
    with connect_writer(url) as postgres:
        writer = Writer(postgres, writes)
        pipe.send(Written(0, 0))
        started = time.perf_counter()
        for number in range(RATE * _MAX_SECONDS):
            if pipe.poll(max(0, started + number / RATE - time.perf_counter())):
                with suppress(ConnectionError):
                    pipe.send(Written(number, time.perf_counter() - started))
                return
            if number % 10:
                first = random.randrange(len(places))
                writer.insert(places[first : first + random.randint(1, _MAX_INSERTED_ROWS)])
            elif with_dimensions and number % 100 == 0:
                writer.move_dimension_row(random)
            else:
                place = next(untouched)
                random.choice((writer.update, writer.delete))(range(place, place + 1))
