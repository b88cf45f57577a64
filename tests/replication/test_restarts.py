"""A persistent slot spares a reload after a restart or a cut, but only if it has kept every change."""

import os
import signal

import pytest

from tests.replication.rig import CUT, NEW_SALE, server_setting
from tests.support.waiting import wait_until

WRITES = f"""
{NEW_SALE}; UPDATE sale SET amount = amount + 1 WHERE sale_id % 7 = 0;
DELETE FROM sale WHERE sale_id = (SELECT min(sale_id) FROM sale); UPDATE city SET name = name || '!' WHERE city_id = 2
"""


def test_a_restart_is_warm_after_sigterm_and_after_sigkill(durable_sales):
    db = durable_sales
    # With no key, a change that is applied twice would show.
    db.direct.must("ALTER TABLE other REPLICA IDENTITY FULL")
    db.proxied.must("CREATE CACHE others AS SELECT n, factorial(n) FROM other")  # That expression is stored.
    writes, count = f"{WRITES}; INSERT INTO other VALUES (1)", "SELECT count(*), sum(factorial(n)) FROM other"
    open_writer = db.connect(proxied=False)
    for kill in (False, True):
        db.follows(writes)
        db.caches()  # Merges that write. The next is still only in memory when the proxy ends.
        db.follows(writes)
        open_writer.must("BEGIN; INSERT INTO other VALUES (2)")
        with db.proxy_down(kill):
            db.direct.must(writes)
        db.recovers()
        db.recovers(count)
        open_writer.must("COMMIT")
        db.check(count)
        assert (db.builds(), db.builds("others")) == (1, 1), f"reloaded, with kill={kill}"


@pytest.mark.parametrize(
    ("statements", "kill"),
    [
        (["ALTER TABLE sale ALTER amount TYPE int USING amount * 2"], False),
        (["ALTER TABLE sale RENAME TO x", "DELETE FROM x WHERE amount = 1", "ALTER TABLE x RENAME TO sale"], False),
        (["ALTER TABLE sale SET UNLOGGED", WRITES, "ALTER TABLE sale SET LOGGED"], True),
        ([WRITES, "SELECT pg_drop_replication_slot('{name}')"], False),
        ([WRITES, "SELECT pg_replication_slot_advance('{name}', pg_current_wal_lsn())"], True),
    ],
    ids=["rewrite", "renamed for a while", "unlogged for a while", "dropped slot", "advanced slot"],
)
def test_a_restart_reloads_if_the_slot_cannot_tell_all_that_happened(durable_sales, statements, kill):
    db = durable_sales
    (name,) = db.slots()
    with db.proxy_down(kill):
        for statement in statements:
            db.direct.must(statement.format(name=name))
    db.recovers()
    assert db.builds() > 1
    db.follows(WRITES)


def test_a_restart_reloads_if_the_server_has_discarded_the_slots_log(durable_sales):
    db = durable_sales

    def is_lost():
        for statement in (WRITES, "SELECT pg_switch_wal()", "CHECKPOINT"):
            db.direct.must(statement)
        return db.slots("wal_status") == ["lost"]

    with db.proxy_down():
        db.direct.must("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'")
        db.direct.must("SELECT pg_reload_conf()")
        wait_until(is_lost)
    db.recovers()
    db.follows()


def test_a_temporary_slot_dies_with_its_proxy(sales):
    with sales.proxy_down(kill=True):
        assert sales.slots() == []
        sales.direct.must(WRITES)
    sales.recovers()
    assert sales.builds() == 2
    sales.follows()


def test_a_cut_stream_resumes_a_persistent_slot(durable_sales):
    db = durable_sales
    for _ in range(2):
        db.follows(WRITES)
        assert db.column(CUT) == ["t"]
        db.direct.must(WRITES)
        db.recovers()
    assert db.builds() == 1


def test_a_cut_stream_costs_a_temporary_slot_a_reload(sales):
    assert sales.column(CUT) == ["t"]
    sales.direct.must(WRITES)
    sales.recovers()
    assert sales.builds() == 2
    sales.follows()


def test_a_frozen_proxy_loses_its_temporary_slot_and_knows_it_on_waking(sales):
    os.killpg(sales.proxy.pid, signal.SIGSTOP)
    try:
        with server_setting(sales.server, "wal_sender_timeout", "100ms"):
            wait_until(lambda: not sales.slots())
        sales.direct.must(WRITES)
    finally:
        os.killpg(sales.proxy.pid, signal.SIGCONT)
    sales.recovers()
    sales.follows()


def test_a_parquet_file_does_not_come_back_with_other_columns_after_a_warm_restart(durable_sales):
    db = durable_sales
    db.direct.must("CREATE TABLE fee (id int PRIMARY KEY, fee numeric); INSERT INTO fee VALUES (1, 1)")
    db.proxied.must("CREATE CACHE p USING parquet AS SELECT id, sum(fee) FROM fee GROUP BY 1")

    def is_refused():
        return any("Cannot keep" in (row[-1] or "") for row in db.proxied.must("SHOW CACHES").text)

    db.direct.must("UPDATE fee SET fee = 'NaN'")
    wait_until(is_refused)
    with db.proxy_down():
        pass
    wait_until(is_refused)
    assert db.builds("p") == 1
    assert not (db.data_dir / "parquet" / "p" / "data.parquet").exists()
