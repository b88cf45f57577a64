"""A malformed change is a ProtocolError, and decoding changes in bulk agrees with decoding them one by one."""

import struct
from contextlib import suppress
from types import SimpleNamespace

import pytest

from catalog.sources import Leaf, Source
from catalog.tables import Column, Table
from catalog.types import TEXT
from pgwire import pgoutput
from pgwire.framing import ProtocolError
from pgwire.pgoutput import UNCHANGED, Keepalive, Relation
from rewriter.scalars import Form
from store.forms import Profile
from store.mirror import Mirror
from store.replication.spool import Spool
from store.upkeep import changes
from store.upkeep.changes import Changes, Decoder
from tests.fuzz.mutations import mutated_bytes
from tests.fuzz.rounds import fuzz

OID = 16_400
NAMES = ("id", "kept", "unread", "last")
RELATION = Relation(OID, tuple((name, TEXT.oid) for name in NAMES), ("id",))
VALUES = [None, "", "a", "é中", "t\1\1\1\1n", "x" * 300]


def encoded(kind, old, new):
    def row(tag, cells):
        marks = {None: b"n", UNCHANGED: b"u"}
        values = (marks.get(cell) or b"t" + len(cell.encode()).to_bytes(4) + cell.encode() for cell in cells)
        return tag + len(cells).to_bytes(2) + b"".join(values)

    rows = (row(tag, cells) for tag, cells in ((b"K", old), (b"N", new)) if cells is not None)
    return kind + OID.to_bytes(4) + b"".join(rows)


def random_changes(random, values=VALUES):
    """As (kind, old row, new row). They could have happened in this order to a table with the keys 0 to 3."""
    made, keys = [], set("0123")
    for _ in range(random.randint(1, 8)):
        key, other = random.sample("01234567", 2)
        old, rest = [key, None, None, None], random.choices(values, k=3)
        if key not in keys:
            made.append((b"I", None, [key, *random.choices(VALUES, k=3)]))
            keys.add(key)
        elif other in keys:
            made.append((b"U", None, [key, *rest]))
        elif random.random() < 0.5:
            made.append((b"U", old, [other, *rest]))
            keys ^= {key, other}
        else:
            made.append((b"D", old, None))
            keys.remove(key)
    return made


@pytest.mark.parametrize(
    ("decode", "valid"),
    [
        (Keepalive.decode, struct.pack("!cQQ?", b"k", 1 << 33, 0, True)),
        (Relation.decode, b"R\0\0\x40\x10public\0t\0d\0\2" + b"\1id\0\0\0\0\x17\xff\xff\xff\xff" * 2),
        (pgoutput.begin_xid, struct.pack("!cQQI", b"B", 1, 2, 3)),
        (pgoutput.commit_end, struct.pack("!cxQQQ", b"C", 1, 2, 3)),
        (pgoutput.changed_relations, struct.pack("!cIxII", b"T", 2, OID, OID + 1)),
    ],
    ids=["keepalive", "relation", "begin", "commit", "truncate"],
)
def test_messages_without_rows(decode, valid):
    decode(valid)

    def check(message):
        with suppress(ProtocolError):
            decode(message)

    fuzz(500, lambda random: mutated_bytes(random, valid), check)


def test_a_change_decodes_whole_or_not_at_all():
    def generate(random):
        change = random.choice(random_changes(random, [*VALUES, UNCHANGED]))
        message = encoded(*change)
        return change, message[: random.randrange(len(message))], mutated_bytes(random, message)

    def check(given):
        change, cut_short, mutated = given
        assert pgoutput.changed_rows(encoded(*change)) == change[1:]
        with pytest.raises(ProtocolError):
            pgoutput.changed_rows(cut_short)
        with suppress(ProtocolError):
            assert len(encoded(b"?", *pgoutput.changed_rows(mutated))) == len(mutated)

    fuzz(1000, generate, check)


@pytest.fixture
def net_effect(tmp_path, monkeypatch):
    """What a transaction of these messages does to a mirror, or None if it is rejected as malformed."""
    columns = tuple(Column(name, number, TEXT) for number, name in enumerate(NAMES, 1))
    held = tuple(column for column in columns if column.name != "unread")
    profiles = {column.name: Profile(Form(TEXT)) for column in held}
    layout = SimpleNamespace(
        mirrors={OID: Mirror("m", Table(OID, "public", "t", columns), held, profiles, {}, ("id",))}
    )
    leaf = Leaf("t", RELATION, ("id",), False, True, True, True, "", True, (OID,), 0, "")
    decoder, spool = Decoder(layout, {OID: Source((leaf,))}), Spool(tmp_path)

    def decode(messages, *, in_bulk):
        monkeypatch.setattr(changes, "_LEAST_IN_BULK", 1 if in_bulk else len(messages) + 1)
        for message in messages:
            spool.add(message, [RELATION])
        try:
            batches = list(decoder.batches(layout, [spool.commit(1, pgoutput.Lsn(0))]))
        except ProtocolError:
            return None
        return [(sorted(map(repr, each.rows.to_pylist())), each.only_new) for each in batches if type(each) is Changes]

    return decode


def test_valid_changes_have_one_net_effect(net_effect):
    def generate(random):
        return [encoded(*change) for change in random_changes(random, random.choice((VALUES, [*VALUES, UNCHANGED])))]

    def check(messages):
        assert net_effect(messages, in_bulk=True) == net_effect(messages, in_bulk=False) is not None

    fuzz(60, generate, check)


@pytest.mark.parametrize("in_bulk", [False, True], ids=["one by one", "in bulk"])
def test_a_transaction_with_a_malformed_change(net_effect, in_bulk):
    """The stream has checked its kind and its table."""

    def generate(random):
        made = random_changes(random)
        messages, at = [encoded(*change) for change in made], random.randrange(len(made))
        if random.random() < 0.1:
            kind, *rows = made[at]
            messages[at] = encoded(kind, *(row and (row * 2)[: random.randint(1, 6)] for row in rows))
        else:
            messages[at] = messages[at][: pgoutput.FIRST_ROW] + mutated_bytes(
                random, messages[at][pgoutput.FIRST_ROW :]
            )
        return messages

    fuzz(150, generate, lambda messages: net_effect(messages, in_bulk=in_bulk))
