"""Readers never get a stale or torn answer while others write and refresh."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.database import FORCE
from tests.support.waiting import wait_until

ROUNDS = 15
# `other` is not cached, so the finish reads it live. Each write raises both numbers together.
READ = "SELECT sum(amount) FILTER (WHERE sale_id = 100), max(n) FROM sale, other WHERE sale_id = 100"
WRITE = "UPDATE sale SET amount = amount + 1 WHERE sale_id = 100; UPDATE other SET n = n + 1"


def test_readers_beside_a_writer(sales):
    sales.direct.must("INSERT INTO other VALUES (0)")
    clients = [sales.connect(**FORCE), sales.connect(**FORCE), sales.connect()]
    committed, served, done = 0, set(), threading.Event()

    def read(client):
        while not done.is_set():
            at_least = committed
            ((cached, live),) = client.must(READ).text
            assert int(cached) == int(live) >= at_least
            if client.route() == "cache:c":
                served.add(int(cached))

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, client) for client in clients]
        try:
            for version in range(1, ROUNDS + 1):
                sales.direct.must(WRITE)
                committed = version
                sales.proxied.must("REFRESH CACHE c")
                wait_until(lambda version=version: version in served or any(each.done() for each in readers))
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert served >= set(range(1, ROUNDS + 1))
