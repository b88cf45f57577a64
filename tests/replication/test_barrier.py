"""A cached answer holds every commit that PostgreSQL would show, and no other."""

import pytest

from tests.replication.rig import NEW_SALE, awaits_standby, next_xid, position, server_setting, synchronous_standbys
from tests.support.sales import TOTALS
from tests.support.waiting import wait_until
from tests.support.wire import query

PAGE, PAGE_HEADER = 8192, 24
SEGMENT, SEGMENT_HEADER = 16 << 20, 40
# The stream never mentions this transaction, so the next read must wait for a position in the log.
ROLLED_BACK = "BEGIN; INSERT INTO other VALUES (0); ROLLBACK"


def pad(client, size):
    client.must(f"SELECT pg_logical_emit_message(true, 'padding', repeat('x', {size}))")


def test_an_asynchronous_commit_is_in_the_next_answer(sales):
    with server_setting(sales.server, "wal_writer_delay", "10s"):  # Nothing else will flush it.
        for writer in (sales.connect(), sales.connect(proxied=False)):
            writer.must("SET synchronous_commit = off")
            for _ in range(15):
                writer.must(NEW_SALE)
                sales.check(TOTALS)
    assert sales.builds() == 1


def test_a_read_does_not_wait_for_an_open_writer_or_see_its_rows(sales):
    writer = sales.connect(proxied=False)
    with server_setting(sales.server, "wal_writer_delay", "10s"):
        for ending in ("ROLLBACK", "COMMIT"):
            writer.must("BEGIN")
            for earlier in (NEW_SALE, ROLLED_BACK) * 3:
                sales.direct.must(earlier)
                writer.must("UPDATE sale SET amount = amount + 1 WHERE sale_id = 1")
                sales.check(TOTALS)
            writer.must(ending)
            sales.check(TOTALS)
    assert sales.builds() == 1


def test_a_read_does_not_wait_for_the_log_of_a_select_that_prunes(sales):
    sales.follows("UPDATE sale SET amount = amount + 1")
    reader = sales.connect(proxied=False)
    with server_setting(sales.server, "wal_writer_delay", "10s"):
        sales.direct.must("UPDATE sale SET amount = amount + 1")
        sales.direct.must(ROLLED_BACK)
        before = position(sales, "insert")
        reader.must("BEGIN; SELECT sum(amount) FROM sale")
        assert position(sales, "insert") > before, "the select should have pruned"
        sales.check(TOTALS)


def test_the_flush_position_may_lie_inside_a_record(sales):
    writer = sales.connect(proxied=False)
    writer.must("BEGIN")
    sales.direct.must("SET synchronous_commit = off")
    sales.direct.must(NEW_SALE)
    sales.direct.must(ROLLED_BACK)

    def flushed_part_of_a_record():
        pad(writer, 3 * PAGE)
        return position(sales, "flush") % PAGE == 0

    wait_until(flushed_part_of_a_record)
    sales.check(TOTALS)


def test_reads_of_an_idle_server_write_no_marker_even_after_one_was_needed(sales):
    sales.direct.must("SET synchronous_commit = off")
    sales.follows()
    sales.caches()  # Merges the write, which would otherwise happen in the midst of the reads.
    before = next_xid(sales)
    for _ in range(15):
        sales.check(TOTALS)
    assert next_xid(sales) == before


def test_reads_after_plain_commits_write_no_marker(sales):
    sales.follows()
    before, commits = next_xid(sales), 30
    for _ in range(commits):
        sales.follows()
    # The server's own housekeeping now and then leaves a record unflushed.
    assert next_xid(sales) - before - commits <= 3


def fill_page(db):
    pad(db.direct, PAGE - position(db, "insert") % PAGE + 1000)
    start = position(db, "insert")
    pad(db.direct, 1000)
    overhead = (end := position(db, "insert")) - start - 1000
    pad(db.direct, max(PAGE - end % PAGE - overhead, 0))
    return position(db, "insert") % PAGE == PAGE_HEADER


def switch_segment(db):
    db.direct.must("SELECT pg_switch_wal()")
    return position(db, "insert") % SEGMENT == SEGMENT_HEADER


@pytest.mark.parametrize("reach_boundary", [fill_page, switch_segment], ids=["page", "segment"])
def test_the_log_may_end_at_a_boundary(sales, reach_boundary):
    sales.direct.must(NEW_SALE)
    sales.direct.must(ROLLED_BACK)
    wait_until(lambda: reach_boundary(sales))
    before = next_xid(sales)
    assert (sales.proxied.must(TOTALS).rows, next_xid(sales)) == (sales.direct.must(TOTALS).rows, before)
    assert sales.proxied.route() == "cache:c"


def test_a_streamed_commit_stays_out_until_it_is_visible_though_a_later_one_is_in(sales):
    held, before = sales.connect(proxied=False), sales.check(TOTALS).rows
    with synchronous_standbys(sales, "absent"):
        held.send(query("UPDATE sale SET amount = 1000 WHERE sale_id = 1"))
        wait_until(lambda: awaits_standby(sales, held))
        end = sales.direct.value("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: sales.holds(f"sent_lsn >= '{end}' FROM pg_stat_replication"))
        assert sales.check(TOTALS).rows == before

        sales.follows()
        sales.caches()  # Merges the later commit, which must leave the earlier one queued.
        later = sales.check(TOTALS).rows
        assert awaits_standby(sales, held)
    assert held.reply().tag == "UPDATE 1"
    assert sales.check(TOTALS).rows != later
    assert sales.builds() == 1


def test_a_prepared_transaction_counts_from_its_commit(sales):
    for name, sale in (("kept", 1), ("undone", 2)):
        sales.direct.must(f"BEGIN; UPDATE sale SET amount = 1000 WHERE sale_id = {sale}; PREPARE TRANSACTION '{name}'")
        sales.check(TOTALS)
    sales.follows()
    sales.direct.must("ROLLBACK PREPARED 'undone'")
    sales.check(TOTALS)
    sales.follows("COMMIT PREPARED 'kept'")


def test_a_transaction_that_may_have_written_goes_to_postgres(sales):
    for statement, route in {
        NEW_SALE: "postgres:transaction_wrote",
        "INSERT INTO other VALUES (1)": "postgres:transaction_wrote",
        "SELECT FROM sale WHERE sale_id = 1 FOR SHARE": "postgres:transaction_wrote",
        "LOCK TABLE sale": "postgres:transaction_wrote",
        "CREATE TEMP TABLE scratch (n int)": "postgres:transaction_wrote",
        "SAVEPOINT s; DELETE FROM sale; ROLLBACK TO s": "postgres:transaction_wrote",
        "UPDATE sale SET amount = 0 WHERE sale_id < 0": "cache:c",
    }.items():
        sales.direct.must(f"BEGIN; {statement}")
        want = sales.direct.must(TOTALS).rows
        sales.direct.must("ROLLBACK")
        sales.proxied.must(f"BEGIN; {statement}")
        assert (sales.proxied.must(TOTALS).rows, sales.proxied.route()) == (want, route), statement
        sales.proxied.must("ROLLBACK")
        sales.check(TOTALS)


def test_each_statement_of_a_read_committed_transaction_sees_the_latest_commits(sales):
    sales.proxied.must("BEGIN")
    for _ in range(3):
        sales.direct.must(NEW_SALE)
        assert (sales.proxied.must(TOTALS).rows, sales.proxied.route()) == (sales.direct.must(TOTALS).rows, "cache:c")


def test_a_transaction_with_a_fixed_snapshot_keeps_it(sales):
    for level, routes in (("REPEATABLE READ", ["cache:c"]), ("SERIALIZABLE", [])):
        before = sales.direct.must(TOTALS).rows
        sales.proxied.must(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
        sales.direct.must(NEW_SALE)
        assert sales.proxied.must(TOTALS).rows == before
        assert sales.proxied.route() in ("postgres:isolation_level", *routes)  # The first, once the sale is merged.
        sales.proxied.must("COMMIT")
        assert sales.check(TOTALS).rows != before


def test_a_marker_from_another_role_proves_nothing(sales):
    sales.direct.must("CREATE ROLE stranger LOGIN; SET synchronous_commit = off")
    stranger, (slot,) = sales.connect(proxied=False, user="stranger"), sales.slots()
    for prefix in ("pgwide", slot):
        for transactional in ("true", "false"):
            stranger.must(f"BEGIN READ ONLY; SELECT pg_logical_emit_message({transactional}, '{prefix}', ''); COMMIT")
            sales.follows()
    assert sales.builds() == 1
