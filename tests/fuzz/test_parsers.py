"""The cache-command parser raises nothing, and the SQL parser nothing but a Refusal."""

from contextlib import suppress

import pytest

from accelerator.fingerprint import Fingerprinter, fingerprint
from proxy.worker.command_syntax import parse_commands
from rewriter.binder.parse import parse
from rewriter.refusal import Refusal
from tests.fuzz.mutations import mutated_bytes, mutated_list
from tests.fuzz.nestings import NESTINGS, nested
from tests.fuzz.rounds import fuzz, no_hang
from tests.fuzz.statements import mutated_case

COMMANDS = [
    "CREATE CACHE IF NOT EXISTS c USING parquet CLUSTER BY ( a . b , c ) REFRESH ON COMMIT FOR TABLE s . t",
    """create cache "É""c" refresh every interval '1h30min' as select 'é' , count ( * ) from t ; show caches""",
    "/* a /* b */ */ CREATE CACHE c REFRESH ON DEMAND AS WITH w AS ( TABLE t ) SELECT $$x$$ FROM w -- c",
    "DROP CACHE IF EXISTS c ; REFRESH CACHE c ; ALTER CACHE c DISABLE REWRITE ; ALTER CACHE c ENABLE REWRITE",
    "ALTER CACHE c ADD ROLLUP r ( a . b , sum ( c * ( 1 - d ) ) ) ; ALTER CACHE c DROP ROLLUP r ; SHOW CACHE ADVICE",
    "EXPLAIN CACHE SELECT 1",
    "SHOW CACHE MISSES ; SHOW CACHE HELP",
    'SHOW pgwide . last_route ; SHOW "pgwide.mode" ; SHOW pgwide.max_staleness',
]
ODD_TOKENS = [
    *("''", '""', "$1", "1é", "$1é", "0x", "1e", "é" * 40, "'0s'", "'1e9'", "'999999999999 weeks'", "'1s'\n'1s'"),
    *(r"E'\xff'", r"E'\u12é'", r"E'\ud800é'", r"U&'\00e9'", r'U&"\00e9"', "U&'é' UESCAPE 'é'", "U&'a' UESCAPE '!'"),
    *("B'1'", "X'é'", "N'a'", "$é$", "NOT", "NULLS", "WITH", "\0", "\v", "\u00a0"),
]
WORDS = [word for command in COMMANDS for word in command.split(" ")] + ODD_TOKENS * 2


def garbled(random, words):
    for _ in range(random.randrange(3)):
        words = mutated_list(random, words, WORDS)
    text = " ".join(words).encode()
    return mutated_bytes(random, text) if random.random() < 0.4 else text


def test_cache_commands():
    assert all(parse_commands(text.encode())[0].error is None for text in COMMANDS)

    def check(text):
        for command in parse_commands(text) + parse_commands(text, only_one=True):
            if command.error:
                assert 0 < (command.error.position or 1) <= len(text) + 1
                assert b"\0\0" not in command.error.encode()[5:-1]
            else:
                assert text.decode()[command.offset :].startswith(command.select)

    fuzz(1000, lambda random: garbled(random, random.choice(COMMANDS).split(" ")), check)


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        (b"", b"DROP CACHE c;", b""),
        (b"EXPLAIN CACHE SELECT ", b"1,", b"1"),
        (b"CREATE CACHE c FOR TABLE t", b".t", b""),
        (b"CREATE CACHE c REFRESH EVERY '", b"1s", b"' FOR TABLE t"),
    ],
)
def test_a_long_command_is_refused_unread(start, repeated, end):
    """Commands are parsed on the event loop, where every other client would wait."""
    with no_hang():
        (command,) = parse_commands(start + repeated * 500_000 + end)
    assert command.error.sqlstate == "54000"


def test_endless_comments_are_left_to_postgres():
    assert not parse_commands(b"/**/ " * 2_000 + b"SHOW CACHES")


def test_spelling_without_the_lexer_is_the_lexers():
    literals = ["1", "007", "2147483648", "1.5", "1.", "1e3", "1_0", "''", "'a''b'", "'--'", "'\\'", "'é'", *ODD_TOKENS]

    def variants(random):
        words = garbled(random, mutated_case(random).sql.split(" ")).decode(errors="replace").split(" ")
        places = [at for at, word in enumerate(words) if word[:1] in "'0123456789"] or [0]
        changes = ({random.choice(places): random.choice(literals)} for _ in range(8))
        return [" ".join(change.get(at, word) for at, word in enumerate(words)).encode() for change in ({}, *changes)]

    def check(texts):
        fingerprinter = Fingerprinter()
        for text in texts:
            assert fingerprinter.fingerprint(text) == fingerprint(text) or b"u&" in text.lower()

    fuzz(200, variants, check)


def test_sql():
    def check(text):
        with suppress(Refusal):
            parse(text)

    fuzz(400, lambda random: garbled(random, mutated_case(random).sql.split(" ")).decode(errors="replace"), check)


@pytest.mark.parametrize("name", [name for name in NESTINGS if name != "comments"])
def test_sql_of_great_depth_or_length_is_refused(name):
    with no_hang(), pytest.raises(Refusal, match="not supported"):
        parse(nested(name, 26_000))
