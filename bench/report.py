"""Turns measurements into a Markdown report and a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import geometric_mean, median
from typing import Self

from bench.measure import Measurement

_HEADER = ("Query", "Rows", "PostgreSQL", "DuckDB", "pgwide", "pgwide, first", "× PostgreSQL", "× DuckDB")


@dataclass(frozen=True)
class Outcome:
    """Of one part of the benchmark."""

    markdown: str
    failures: list[str]


@dataclass(frozen=True)
class Times:
    postgres: float
    duckdb: float
    proxy: float
    first_proxy: float

    @classmethod
    def of(cls, one: Measurement) -> Self:
        return cls(median(one.postgres), median(one.duckdb), median(one.proxy), one.first_proxy)

    @classmethod
    def mean_of(cls, measurements: Sequence[Measurement]) -> Self:
        columns = zip(*(astuple(cls.of(one)) for one in measurements), strict=True)
        return cls(*map(geometric_mean, columns))

    def cells(self) -> tuple[str, ...]:
        milliseconds = (f"{seconds * 1000:,.1f}" for seconds in astuple(self))
        return (*milliseconds, f"{self.postgres / self.proxy:.1f}", f"{self.duckdb / self.proxy:.1f}")


def markdown(title: str, measurements: Sequence[Measurement], facts: Mapping[str, str]) -> str:
    rows = [(one.query.name, str(one.rows), *Times.of(one).cells()) for one in measurements]
    rows.append(("Geometric mean", "", *Times.mean_of(measurements).cells()))
    method = (
        f"Milliseconds at the client, the median of {len(measurements[0].proxy)} interleaved warm runs.\n"
        '"First" is the first time that the proxy ever saw the query.'
    )
    return "\n\n".join([f"## {title}", method, table(_HEADER, rows), notes(facts)])


def failures(measurements: Sequence[Measurement], min_speedup: float) -> list[str]:
    found = [f"{one.query.name} {fault}" for one in measurements for fault in sorted(one.faults)]
    mean = Times.mean_of(measurements)
    if (speedup := mean.postgres / mean.proxy) < min_speedup:
        found.append(f"the speed-up over PostgreSQL is {speedup:.1f}, below {min_speedup:g}")
    return found


def notes(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too. The first column is text; the rest are numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    return "\n".join(
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in (header, rule, *rows)
    )
