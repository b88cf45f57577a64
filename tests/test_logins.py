"""PostgreSQL decides who gets in, by any password method, whichever sides of the proxy use TLS."""

import os
import ssl
import struct
import subprocess

import asyncpg
import psycopg
import pytest
from psycopg import pq

from pgwire.framing import ProtocolError
from pgwire.scram import ScramClient
from tests.support import wire
from tests.support.certificates import Authority, tls_server
from tests.support.front_door import (
    IS_ENCRYPTED,
    Remote,
    connect,
    knock,
    read_message,
    read_until,
    refusal,
    running_proxy,
    startup,
    value,
)
from tests.support.waiting import wait_until

PASSWORD = "correct-horse"

# The default sslmode tries both, so the database decides whether the proxy's connection uses TLS.
HBA = """
hostssl   plain       all          127.0.0.1/32 reject
hostnossl encrypted   all          127.0.0.1/32 reject
host      all         postgres     127.0.0.1/32 trust
host      replication postgres     127.0.0.1/32 trust
host      all         by_md5       127.0.0.1/32 md5
host      all         by_password  127.0.0.1/32 password
host      all         by_gss       127.0.0.1/32 gss
host      all         all          127.0.0.1/32 scram-sha-256
host      replication all          127.0.0.1/32 scram-sha-256
"""

each_method = pytest.mark.parametrize("user", ["by_scram", "by_md5", "by_password"])
each_client_side = pytest.mark.parametrize("sslmode", ["disable", "require"])
each_server_side = pytest.mark.parametrize("database", ["plain", "encrypted"])


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def postgres(authority):
    # Channel binding hashes the certificate as its issuer did, so not always with SHA-256.
    with tls_server(authority, authority.issue("postgres", "sha384"), HBA) as server:
        with connect(server) as admin:
            for database in ("plain", "encrypted"):
                admin.execute(f"CREATE DATABASE {database}")
            for user in ("by_scram", "by_password", "odd"):
                admin.execute(f"CREATE ROLE {user} LOGIN REPLICATION PASSWORD '{PASSWORD}'")
            admin.execute(f"SET password_encryption = md5; CREATE ROLE by_md5 LOGIN PASSWORD '{PASSWORD}'")
        yield server


@pytest.fixture(scope="module")
def proxy(postgres, authority, tmp_path_factory):
    certificate, key = authority.issue("proxy")
    url = f"postgresql://by_scram:{PASSWORD}@127.0.0.1:{postgres.port}/postgres"
    with running_proxy(url, tmp_path_factory.mktemp("data"), "--tls-cert", certificate, "--tls-key", key) as proxy:
        yield proxy
    assert PASSWORD not in proxy.log_path.read_text()


@pytest.fixture(scope="module")
def remote(proxy):
    with Remote(proxy) as remote:
        yield remote


@each_method
@each_client_side
@each_server_side
def test_libpq(proxy, user, sslmode, database):
    with connect(proxy, user, database, password=PASSWORD, sslmode=sslmode) as client:
        assert value(client, "SELECT session_user") == user
        assert client.pgconn.ssl_in_use == (sslmode == "require")
        assert value(client, IS_ENCRYPTED) == (database == "encrypted")
    with pytest.raises(psycopg.OperationalError, match=f'password authentication failed for user "{user}"'):
        connect(proxy, user, database, password=PASSWORD + "?", sslmode=sslmode)


@each_method
@each_client_side
@each_server_side
async def test_asyncpg(proxy, user, sslmode, database):
    client = await asyncpg.connect(proxy.url(database, user), password=PASSWORD, ssl=sslmode)
    assert await client.fetchval("SELECT session_user") == user
    await client.close()
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(proxy.url(database, user), password="", ssl=sslmode)


def test_psql_with_its_defaults(proxy, postgres):
    command = [postgres.bin_dir / "psql", "-XAtw", proxy.url("postgres", "by_scram"), "-c", IS_ENCRYPTED]
    environment = os.environ | {"PGPASSWORD": PASSWORD}
    assert subprocess.run(command, env=environment, capture_output=True, timeout=60).stdout == b"t\n"


@pytest.mark.parametrize(
    ("user", "database", "complaint"),
    [("nobody", "postgres", "password authentication failed"), ("by_scram", "nowhere", '"nowhere" does not exist')],
)
def test_refusals_are_postgresqls_own(proxy, user, database, complaint):
    with pytest.raises(psycopg.OperationalError, match=complaint):
        connect(proxy, user, database, password=PASSWORD, sslmode="require")


@pytest.mark.parametrize(
    "password",
    [
        pytest.param("\u2168\u00ad\u00a0e\u0301".encode(), id="normalised"),
        pytest.param("a\u200bb".encode(), id="both a space and nothing"),
        pytest.param("\u00ad".encode(), id="nothing left"),
        pytest.param("\u2168\a".encode(), id="prohibited"),
        pytest.param("a\u0340".encode(), id="prohibited until normalised"),
        pytest.param("\u1d2c\u2168".encode(), id="unassigned in Unicode 3.2"),
        pytest.param("\u0627\u00a0\u0628".encode(), id="right to left"),
        pytest.param("\u0627\u00a01".encode(), id="mixed directions"),
        pytest.param(b"caf\xe9", id="not UTF-8"),
        pytest.param(b"x" * 2000, id="long"),
    ],
)
def test_the_proxy_prepares_a_password_as_libpq_does(proxy, postgres, password):
    with connect(postgres) as admin:
        secret = admin.pgconn.encrypt_password(password, b"odd", b"scram-sha-256").decode()
        admin.execute(f"ALTER ROLE odd PASSWORD '{secret}'")
    client = pq.PGconn.connect(
        f"host=127.0.0.1 port={proxy.port} user=odd dbname=encrypted password=".encode() + b"'%s'" % password
    )
    assert (client.status, client.ssl_in_use) == (pq.ConnStatus.OK, True), client.error_message
    client.finish()


def test_a_role_cannot_make_the_proxy_hash_for_minutes(proxy, postgres):
    key = "A" * 43 + "="
    with connect(postgres) as admin:
        secret = f"SCRAM-SHA-256$2000000:c2FsdA==${key}:{key}"  # ALTER ROLE would spend the time to check it.
        admin.execute("UPDATE pg_authid SET rolpassword = %s WHERE rolname = 'odd'", [secret])
    with pytest.raises(psycopg.OperationalError, match="iteration count 2000000"):
        connect(proxy, "odd", "encrypted", password="any", sslmode="require")


def test_the_proxy_binds_its_own_exchange_and_checks_the_servers_signature(authority):
    scram = ScramClient(b"any", ssl.PEM_cert_to_DER_cert(authority.root.read_text()))
    assert (scram.mechanism, scram.first[:2]) == (b"SCRAM-SHA-256-PLUS", b"p=")
    with pytest.raises(ProtocolError, match="malformed"):
        scram.final(b"r=another,s=c2FsdA==,i=1")
    scram.final(scram.first.rpartition(b",")[2] + b"more,s=c2FsdA==,i=1")
    with pytest.raises(ProtocolError, match="signature"):
        scram.verify(b"v=" + b"A" * 43 + b"=")


@each_server_side
def test_channel_binding_cannot_be_had_through_another_certificate(proxy, database):
    with pytest.raises(psycopg.OperationalError, match="channel binding"):
        connect(proxy, "by_scram", database, password=PASSWORD, sslmode="require", channel_binding="require")


@pytest.mark.parametrize(
    ("sslmode", "database"), [("disable", "plain"), ("disable", "encrypted"), ("require", "plain")]
)
def test_scram_is_relayed_unless_both_sides_use_tls(proxy, sslmode, database):
    connect(proxy, "by_scram", database, password=PASSWORD, sslmode=sslmode, require_auth="scram-sha-256").close()


@each_method
def test_a_remote_client_logs_in_over_tls(remote, user):
    connect(remote, user, "encrypted", password=PASSWORD, sslmode="require").close()


@pytest.mark.parametrize("user", ["by_scram", "by_md5"])
def test_a_remote_client_without_tls_does_not_satisfy_hostssl(remote, user):
    with connect(remote, user, password=PASSWORD, sslmode="disable") as client:
        assert not value(client, IS_ENCRYPTED)
    with pytest.raises(psycopg.OperationalError, match=r"pg_hba\.conf rejects .* no encryption"):
        connect(remote, user, "encrypted", password=PASSWORD, sslmode="disable")


def test_a_remote_client_is_not_asked_for_a_password_in_the_clear(remote):
    error = refusal(knock(remote, startup(user="by_password")))
    assert (error["C"], error["M"]) == ("28000", "pgwide does not ask for a password in the clear")


def test_gssapi_is_refused(proxy):
    assert "does not support the authentication method" in refusal(knock(proxy, startup(user="by_gss")))["M"]


@pytest.mark.parametrize(
    "parameters", [{}, {"database": "plain"}, {"replication": "true"}, {"replication": "database"}]
)
def test_trust_admits_no_remote_client_nor_what_it_pipelined(remote, proxy, postgres, parameters):
    is_physical = parameters.get("replication") == "true"
    intrusion = "CREATE_REPLICATION_SLOT intruder PHYSICAL" if is_physical else "CREATE ROLE intruder"
    error = refusal(knock(remote, startup(application_name="intruder", **parameters) + wire.query(intrusion)))
    assert (error["C"], "--allow-trust" in error["H"]) == ("28000", True)
    with connect(postgres) as admin:
        wait_until(
            lambda: not value(admin, "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'intruder'")
        )
        assert not value(admin, "SELECT to_regrole('intruder') IS NOT NULL OR EXISTS (TABLE pg_replication_slots)")


def test_trust_admits_no_remote_client_over_tls(remote):
    with pytest.raises(psycopg.OperationalError, match="does not admit a remote client without a password"):
        connect(remote, sslmode="require")


def test_what_a_local_client_pipelined_is_answered(proxy):
    with knock(proxy, startup() + wire.query("SELECT repeat('x', 2) --" + "-" * 300_000)) as client:
        read_until(client, b"Z")
        assert wire.Reply.of(read_until(client, b"Z")).text == [("xx",)]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (wire.query("SELECT 1"), "expected password response"),
        (b"p" + struct.pack("!i", 70_000), "invalid length"),
        (b"p" + struct.pack("!i", -1), "invalid length"),
    ],
)
def test_a_bad_answer_to_a_challenge(proxy, answer, complaint):
    client = knock(proxy, startup(user="by_scram"))
    assert read_message(client) == (b"R", b"\0\0\0\x0aSCRAM-SHA-256\0\0")
    client.sendall(answer)
    assert complaint in refusal(client)["M"]


@pytest.mark.parametrize("user", ["postgres", "by_scram"])
def test_the_protocol_version_is_negotiated_with_postgresql(proxy, postgres, user):
    packet = startup(wire.PROTOCOL_3_0 + 9, user=user, database="plain", **{"_pq_.unheard_of": "1"})
    with knock(postgres, packet) as direct, knock(proxy, packet) as proxied:
        expected = read_until(direct, b"R")
        assert expected[0][0] == b"v"
        assert read_until(proxied, b"R") == expected


def test_replication_is_relayed(proxy, postgres, tmp_path):
    url = f"{proxy.url('postgres', 'by_scram')}?password={PASSWORD}&sslmode=require"
    with psycopg.connect(url, replication="database", autocommit=True) as client:
        assert client.execute("IDENTIFY_SYSTEM").fetchone()[3] == "postgres"
    command = [postgres.bin_dir / "pg_basebackup", "-d", url, "-D", tmp_path / "copy", "-Ft", "-c", "fast", "--no-sync"]
    subprocess.run(command, check=True, timeout=120)
    assert (tmp_path / "copy" / "pg_wal.tar").stat().st_size > 0
