"""What relaying costs: `pgbench -S` directly, through PgBouncer, and through a proxy that caches the very table."""

import re
import subprocess
from statistics import median

from bench.output import machine, report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.server.testbed import Testbed
from bench.serving.pgbouncer import running_pgbouncer
from proxy.demo.postgres import ServerError, find_programs

_MIN_RATIO = 0.8
_SCALE, _CLIENTS = 10, 8
_PROTOCOLS = ("simple", "extended", "prepared")
_PEERS = ("PostgreSQL", "PgBouncer", "pgwide")


def compare_with_pgbouncer(testbed: Testbed, runs: int, seconds: int) -> Outcome:
    log("loading pgbench's tables")
    _pgbench("--initialize", "--quiet", f"--scale={_SCALE}", testbed.url)
    testbed.proxy.execute("CREATE CACHE accounts FOR TABLE pgbench_accounts")
    failures = testbed.wrong_answers()  # The stream is past the load.
    with running_pgbouncer(testbed.postgres.info) as pgbouncer:
        urls = dict(zip(_PEERS, (testbed.url, pgbouncer.url, testbed.process.url()), strict=True))
        rates = {protocol: _take_turns(urls, protocol, runs, seconds) for protocol in _PROTOCOLS}
    testbed.proxy.execute("DROP CACHE accounts")
    _pgbench("--initialize", "--init-steps=d", testbed.url)

    ratios = {protocol: [run["pgwide"] / run["PgBouncer"] for run in rates[protocol]] for protocol in _PROTOCOLS}
    for protocol, own in ratios.items():
        if (ratio := median(own)) < _MIN_RATIO:
            failures.append(f"{protocol}: pgwide reached {ratio:.2f} times PgBouncer's throughput, below {_MIN_RATIO}")
    rows = [
        (
            protocol,
            *(f"{median(run[peer] for run in rates[protocol]):,.0f}" for peer in _PEERS),
            f"{median(own):.2f} ({min(own):.2f} to {max(own):.2f})",
        )
        for protocol, own in ratios.items()
    ]
    method = f"Transactions a second, the median of {runs} interleaved runs of {seconds} s."
    facts = {
        "pgbench": f"scale {_SCALE}, {_CLIENTS} clients; pgwide has a cache of `pgbench_accounts`",
        "Peer": f"{pgbouncer.version}, in session mode",
        "Machine": machine.describe(),
    }
    table = report.table(("Protocol", *_PEERS, "× PgBouncer"), rows)
    return Outcome("\n\n".join(["## pgbench -S", method, table, report.notes(facts)]), failures)


def _take_turns(urls: dict[str, str], protocol: str, runs: int, seconds: int) -> list[dict[str, float]]:
    """Each run's rates, by peer. The order alternates, so that drift in the machine's speed favours none."""
    log(f"pgbench -S over the {protocol} protocol")
    for url in urls.values():
        _rate(url, protocol, seconds=1)
    orders = (_PEERS[::-1] if run % 2 else _PEERS for run in range(runs))
    return [{peer: _rate(urls[peer], protocol, seconds) for peer in order} for order in orders]


def _rate(url: str, protocol: str, seconds: int) -> float:
    load = f"--client={_CLIENTS}", f"--jobs={min(machine.cores(), _CLIENTS)}", f"--time={seconds}"
    (rate,) = re.findall(r"tps = ([\d.]+)", _pgbench("-S", "--no-vacuum", f"--protocol={protocol}", *load, url))
    return float(rate)


def _pgbench(*arguments: str) -> str:
    done = subprocess.run([find_programs() / "pgbench", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise ServerError(f"pgbench failed:\n{done.stderr}")
    return done.stdout
