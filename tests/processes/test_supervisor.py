"""The processes of `pgwide serve` start, stop and are replaced together, and several relays act as one."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from proxy.config.settings import Address
from proxy.demo.process import ProxyProcess
from proxy.transport.listeners import listening_sockets
from tests.support.database import FORCE, Database
from tests.support.front_door import knock, refusal, running_proxy, startup
from tests.support.sales import TOTALS, create_sales
from tests.support.waiting import wait_until
from tests.support.wire import Client, ServerClosed, query
from tests.test_interrupts import start_endless, wait_for_engine

LIMIT = 12
# A supervisor in a hurry, whose first child hangs once it is ready, and whose second hangs before that.
HANGING = """
import logging, os, signal, time
from proxy.processes import supervisor
from proxy.processes.board import Board

async def job(parent):
    if len(runs) != 1:
        parent.say_ready()
    if len(runs) == 2:
        os.kill(os.getppid(), signal.SIGINT)
        os._exit(0)
    time.sleep(100)

logging.basicConfig(format="%(message)s")
supervisor._TICK_SECONDS, supervisor._HUNG_TICKS, runs = 0.1, 2, []
with supervisor.Supervisor(Board(1)) as running:
    running.start("relay", job, on_end=lambda: runs.append(None))
    running.serve()
"""


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def metric(proxy, name):
    with urlopen(proxy.status_url + "metrics") as response:
        return float(re.search(rf"^{re.escape(name)} (.*)", response.read().decode(), re.MULTILINE)[1])


@pytest.fixture(scope="module")
def several(server, tmp_path_factory):
    options = ("--relays", "3", "--max-connections", str(LIMIT), "--http", "127.0.0.1:0")
    with Database(server, tmp_path_factory.mktemp("data"), *options) as database:
        yield create_sales(database)


def test_a_relay_loads_no_parser_and_no_engine(server, tmp_path):
    with ProxyProcess(server.url(), tmp_path) as proxy, Client(proxy.url(), **FORCE) as client:
        client.must("SELECT 1 AS n INTO loaded")
        for sql in ("CREATE CACHE c FOR TABLE loaded", "SHOW CACHES", "VERIFY CACHE c", "SELECT sum(n) FROM loaded"):
            client.must(sql)
        client.must("DROP TABLE loaded")
        assert client.simple("REFRESH CACHE c").error
        relay, worker = (Path(f"/proc/{proxy.children(kind)[0]}/maps").read_text() for kind in ("relay", "worker"))
    libraries = ("duckdb", "pg_query", "pyarrow")
    assert [[name in maps for name in libraries] for maps in (relay, worker)] == [[False] * 3, [True] * 3]


def test_no_process_outlives_a_killed_supervisor(server, tmp_path):
    with running_proxy(server.url(), tmp_path, "--relays", 2, "--http", "127.0.0.1:0") as proxy:
        children = proxy.children()
        os.kill(proxy.worker_pid, signal.SIGSTOP)
        os.kill(proxy.pid, signal.SIGKILL)
        assert len(children) == 4
        wait_until(lambda: not any(map(is_alive, children)))


def test_any_child_that_hangs_is_replaced():
    root = Path(__file__).parents[2]
    ran = subprocess.run([sys.executable, "-c", HANGING], cwd=root, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr.count("the relay has hung")) == (0, 2), ran.stderr


def test_a_child_that_ends_during_the_drain_is_logged(server, tmp_path):
    with running_proxy(server.url(), tmp_path) as proxy, Client(proxy.url()) as client:
        client.must("BEGIN")
        os.kill(proxy.pid, signal.SIGTERM)
        wait_until(lambda: "draining" in proxy.log_path.read_text())
        os.kill(proxy.worker_pid, nameless := signal.SIGRTMIN + 1)
        wait_until(lambda: f"ERROR the worker was ended by signal {nameless}" in proxy.log_path.read_text())
        assert (client.must("COMMIT").tag, proxy.wait(30)) == ("COMMIT", 0)


def test_a_signal_to_every_process_drains_as_one_to_the_supervisor_does(server, tmp_path):
    with running_proxy(server.url(), tmp_path, "--relays", 2) as proxy, Client(proxy.url()) as client:
        client.must("BEGIN")
        os.killpg(proxy.pid, signal.SIGTERM)
        wait_until(lambda: "draining" in proxy.log_path.read_text())
        assert {refusal(knock(proxy, startup()))["C"] for _ in range(10)} == {"57P03"}
        assert (client.must("SHOW CACHES").tag, client.must("COMMIT").tag) == ("SHOW", "COMMIT")
        assert proxy.wait(30) == 0


def test_the_limit_and_the_metrics_are_of_all_relays(several):
    served = 'pgwide_select_duration_seconds_count{route="cache"}'
    before = metric(several.proxy, served)
    with ExitStack() as stack:
        for _ in range(LIMIT - 1):
            stack.enter_context(Client(several.proxy.url(), **FORCE)).must(TOTALS)
        assert {refusal(knock(several.proxy, startup()))["C"] for _ in range(10)} == {"53300"}
        assert metric(several.proxy, "pgwide_client_connections") == LIMIT
    assert metric(several.proxy, served) == before + LIMIT - 1
    wait_until(lambda: metric(several.proxy, "pgwide_client_connections") == 1)


def test_a_cancel_request_reaches_the_engine_through_any_relay(several):
    for _ in range(4):
        with start_endless(several) as client:
            client.cancel()
            assert client.reply().sqlstate == "57014"
        wait_for_engine(several, at_work=False)


def test_a_second_proxy_cannot_share_the_port(several):
    with ExitStack() as stack:
        starting = listening_sockets(Address("127.0.0.1", 0), 2, stack)[0][0]  # Its relays are not running yet.
        for port in (several.proxy.port, starting.getsockname()[1]):
            with pytest.raises(OSError, match="in use"):
                listening_sockets(Address("127.0.0.1", port), 2, stack)


def test_the_port_is_closed_while_the_others_stop(server, tmp_path, frozen):
    def is_refused():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", proxy.port)) != 0

    with running_proxy(server.url(), tmp_path, "--relays", 2) as proxy, frozen(proxy.worker_pid):
        os.kill(proxy.pid, signal.SIGINT)
        wait_until(is_refused)


def test_the_page_tells_of_a_worker_that_is_down(several, frozen):
    with frozen(several.proxy.worker_pid):
        assert metric(several.proxy, "pgwide_worker_up") == 0
        with urlopen(several.proxy.status_url) as page, urlopen(several.proxy.status_url + "healthz") as health:
            assert (b"The worker does not answer" in page.read(), health.status) == (True, 200)
    wait_until(lambda: metric(several.proxy, "pgwide_worker_up"))


def test_killed_relays_are_replaced_and_their_places_freed(several):
    for pid in several.proxy.children("relay"):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(ServerClosed):
        several.proxied.send(query("SELECT 1"))
        several.proxied.reply()
    for _ in range(LIMIT):
        client = several.connect(**FORCE)
        assert (client.must(TOTALS).error, client.route()) == (None, "cache:c")
    wait_until(lambda: metric(several.proxy, "pgwide_process_restarts_total") == 3)
