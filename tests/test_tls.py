"""TLS with clients, and libpq's meanings of sslmode on every kind of connection to PostgreSQL."""

import shutil
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from pgwire.authentication import first_answer
from pgwire.errors import PgError
from pgwire.framing import ProtocolError
from pgwire.frontend import Startup
from proxy.config.settings import StartupError
from proxy.config.upstream_url import UpstreamUrl
from proxy.transport.dialer import Dialer
from store.postgres.connections import Upstream
from store.replication.options import Options, SlotKind
from store.replication.stream import Stream
from tests.support import wire
from tests.support.certificates import Authority, tls_server
from tests.support.front_door import (
    GSS_REQUEST,
    IS_ENCRYPTED,
    SSL_REQUEST,
    Remote,
    connect,
    knock,
    read_until,
    refusal,
    running_proxy,
    startup,
    value,
)
from tests.support.waiting import wait_until

HBA = """
hostssl   all  service   127.0.0.1/32 cert
hostssl   all  by_scram  127.0.0.1/32 scram-sha-256
hostssl   all  encrypted 127.0.0.1/32 trust
hostnossl all  plain     127.0.0.1/32 trust
host      all  postgres  127.0.0.1/32 trust
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module")
def identity(authority):
    return authority.issue("postgres")


@pytest.fixture(scope="module")
def postgres(authority, identity):
    with tls_server(authority, identity, HBA, max_connections="200") as server:
        with connect(server) as admin:
            for user in ("service", "by_scram", "encrypted", "plain"):
                admin.execute(f"CREATE ROLE {user} LOGIN REPLICATION PASSWORD 'secret'")
        yield server


@pytest.fixture(scope="module")
def proxy(postgres, authority, identity, tmp_path_factory):
    """It shows PostgreSQL's own certificate, demands TLS on both sides, and logs in with a client certificate."""
    certificate, key = authority.issue("service")
    url = f"{postgres.url(user='service')}?sslmode=verify-full&sslrootcert={authority.root}"
    options = ("--tls-cert", identity[0], "--tls-key", identity[1], "--client-tls", "require", "--allow-trust")
    with running_proxy(f"{url}&sslcert={certificate}&sslkey={key}", tmp_path_factory.mktemp("data"), *options) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".postgresql").mkdir()
    return tmp_path


def wrap(client, authority, alpn=()):
    context = ssl.create_default_context(cafile=authority.root)
    context.verify_flags = ssl.VERIFY_DEFAULT
    context.set_alpn_protocols(alpn)
    return context.wrap_socket(client, server_hostname="127.0.0.1")


@pytest.mark.parametrize(
    "options", [{}, {"sslnegotiation": "direct"}, {"ssl_max_protocol_version": "TLSv1.2"}], ids=str
)
def test_a_client_verifies_the_proxy(proxy, authority, options):
    with connect(proxy, sslmode="verify-full", sslrootcert=authority.root, **options) as client:
        assert value(client, IS_ENCRYPTED)


def test_megabytes_both_ways(proxy):
    text = "".join(map(str, range(1_000_000)))
    with connect(proxy) as client:
        assert client.execute("SELECT %s::text", [text]).fetchone() == (text,)


def test_tls_can_be_required(proxy):
    error = refusal(knock(proxy, startup()))
    assert (error["C"], error["M"]) == ("28000", "pgwide requires TLS for this connection")


def test_the_operator_can_admit_trusted_remote_clients(proxy):
    with Remote(proxy) as remote:
        connect(remote).close()


def test_channel_binding_holds_through_postgresqls_own_certificate(proxy):
    connect(proxy, "by_scram", password="secret", channel_binding="require").close()


def test_a_client_does_not_get_the_service_roles_certificate(proxy):
    with pytest.raises(psycopg.OperationalError, match="requires a valid client certificate"):
        connect(proxy, "service", sslmode="require")
    with connect(proxy) as client:
        assert value(client, "SELECT client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()") is None


def test_plaintext_behind_an_ssl_request_is_refused(proxy):
    assert "unencrypted data" in refusal(knock(proxy, SSL_REQUEST + startup()))["M"]


def test_tls_follows_a_declined_gss_request_but_not_itself(proxy, authority):
    client = knock(proxy, GSS_REQUEST)
    assert client.recv(1) == b"N"
    client.sendall(SSL_REQUEST)
    assert client.recv(1) == b"S"
    client = wrap(client, authority)
    client.sendall(SSL_REQUEST)
    assert refusal(client)["C"] == "0A000"


def test_plaintext_in_place_of_a_handshake_ends_the_connection(proxy):
    with knock(proxy, SSL_REQUEST) as client:
        assert client.recv(1) == b"S"
        client.sendall(startup())
        assert client.recv(100)[:1] in (b"", b"\x15")  # An alert.


def test_direct_tls_needs_alpn(proxy, authority):
    assert "ALPN" in refusal(wrap(knock(proxy), authority, ["http/1.1"]))["M"]


@pytest.mark.parametrize("protocol", ["3.0", "latest"])
@pytest.mark.parametrize("how", ["cancel", "cancel_safe"], ids=["plaintext", "tls"])
def test_cancel(proxy, postgres, how, protocol):
    with (
        connect(postgres) as admin,
        connect(proxy, max_protocol_version=protocol) as client,
        ThreadPoolExecutor() as pool,
    ):
        is_long = protocol == "latest" and admin.info.server_version >= 180000
        assert client.pgconn.full_protocol_version == (30002 if is_long else 30000)
        sleeping = pool.submit(client.execute, "SELECT pg_sleep(30)")
        wait_until(lambda: value(admin, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        getattr(client, how)()
        assert isinstance(sleeping.exception(), psycopg.errors.QueryCanceled)


def test_an_idle_connection_is_small(proxy, authority):
    """Also after it has carried a result that fills its buffers."""

    def resident_kilobytes():
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(proxy.children("relay")[0])]))

    def used_client():
        client = stack.enter_context(wrap(knock(proxy), authority, ["postgresql"]))
        client.sendall(startup() + wire.query("SELECT repeat('x', 100000)"))
        read_until(client, b"C")

    with ExitStack() as stack:
        for _ in range(5):
            used_client()
        before = resident_kilobytes()
        for _ in range(50):
            used_client()
        each = (resident_kilobytes() - before) / 50
    assert each < 100


async def as_client(url):
    packet = Startup.take(bytearray(startup(user=urlsplit(url).username)))
    try:
        channel = await Dialer(UpstreamUrl.parse(url)).open(packet)
    except (OSError, StartupError):
        return None
    channel.endpoint.close()
    return bool(channel.endpoint.tls) if first_answer(channel.buffer).tag == b"R" else None


async def as_service(url):
    with suppress(PgError, ValueError), closing(Upstream(UpstreamUrl.parse(url).for_service)) as upstream:
        async with upstream.connection() as (connection, _):
            return await connection.fetchval(IS_ENCRYPTED)
    return None


async def as_stream(url, directory):
    with suppress(PgError):
        upstream = Upstream(UpstreamUrl.parse(url).for_service)
        stream = await Stream.connect(upstream, Options("0" * 12, SlotKind.AUTO, 1 << 30, None), directory)
        is_encrypted = stream._libpq.ssl_in_use
        stream.close(PgError("57P01", "the test is over"))
        return is_encrypted
    return None


async def encryption_of(url, directory):
    """Whether TLS is used, or None for no connection. All kinds of connection must agree."""
    (outcome,) = {await as_client(url), await as_service(url), await as_stream(url, directory)}
    return outcome


@pytest.mark.parametrize(
    ("login", "options", "expected"),
    [
        ("postgres@127.0.0.1", "", True),
        ("postgres@127.0.0.1", "sslmode=disable", False),
        ("encrypted@127.0.0.1", "sslmode=disable", None),
        ("postgres@127.0.0.1", "sslmode=allow", False),
        ("encrypted@127.0.0.1", "sslmode=allow", True),
        ("plain@127.0.0.1", "sslmode=prefer", False),
        ("postgres@127.0.0.1", "sslmode=require", True),
        ("plain@127.0.0.1", "sslmode=require", None),
        ("postgres@127.0.0.1", "sslmode=require&sslrootcert={stranger}", None),
        ("postgres@127.0.0.1", "sslmode=verify-ca", None),
        ("postgres@127.0.0.1", "sslmode=verify-ca&sslrootcert={stranger}", None),
        ("postgres@localhost", "sslmode=verify-ca&sslrootcert={root}", True),
        ("postgres@localhost", "sslmode=verify-full&sslrootcert={root}", None),
        ("postgres@127.0.0.1", "sslmode=verify-full&sslrootcert={root}", True),
    ],
)
async def test_sslmode(postgres, authority, stranger, home, login, options, expected):
    options = options.format(root=authority.root, stranger=stranger.root)
    assert await encryption_of(f"postgresql://{login}:{postgres.port}/postgres?{options}", home) is expected


@pytest.mark.parametrize(("sslmode", "expected"), [("prefer", False), ("require", None)])
async def test_sslmode_where_postgresql_has_no_tls(server, home, sslmode, expected):
    assert await encryption_of(f"{server.url()}?sslmode={sslmode}", home) is expected


async def test_direct_tls_to_postgresql(postgres, home):
    with connect(postgres) as admin:
        expected = admin.info.server_version >= 170000 or None
    assert await encryption_of(f"{postgres.url()}?sslmode=require&sslnegotiation=direct", home) is expected


async def test_the_default_root_certificate(postgres, authority, stranger, home):
    (default := home / ".postgresql" / "root.crt").write_bytes(authority.root.read_bytes())
    assert await encryption_of(f"{postgres.url()}?sslmode=verify-full", home)
    default.write_bytes(stranger.root.read_bytes())
    assert await encryption_of(f"{postgres.url()}?sslmode=require", home) is None


async def test_the_systems_root_certificates(postgres, authority, stranger, home, monkeypatch):
    for trusted, expected in ((authority, True), (stranger, None)):
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted.root))
        assert await encryption_of(f"{postgres.url()}?sslrootcert=system", home) is expected


async def test_the_url_overrides_the_service_file_and_that_the_environment(postgres, home, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "disable")
    assert await encryption_of(postgres.url(), home) is False
    (home / ".pg_service.conf").write_text("[shop]\nsslmode=require\n")
    monkeypatch.setenv("PGSERVICE", "shop")
    assert await encryption_of(postgres.url(), home) is True
    assert await encryption_of(f"{postgres.url()}?sslmode=allow", home) is False


async def test_the_default_client_certificate_is_only_the_service_roles(postgres, authority, home):
    for file, name in zip(authority.issue("service"), ("postgresql.crt", "postgresql.key"), strict=True):
        shutil.copy(file, home / ".postgresql" / name)
    url = postgres.url(user="service")
    assert (await as_service(url), await as_client(url)) == (True, None)


@pytest.mark.parametrize("answer", [b"S" + wire.frame(b"R", bytes(4)), wire.frame(b"E", b"Mforged\0\0")])
async def test_plaintext_from_upstream_is_not_believed(answer):
    def impostor():
        with listener.accept()[0] as peer:
            peer.recv(8)
            peer.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=impostor, daemon=True).start()
        with pytest.raises(ProtocolError, match="invalid response to SSL request"):
            await as_client(f"postgresql://postgres@127.0.0.1:{listener.getsockname()[1]}/postgres")


def test_demanding_tls_of_postgresql_demands_it_of_remote_clients(postgres, tmp_path):
    with running_proxy(f"{postgres.url()}?sslmode=require", tmp_path / "data") as proxy, Remote(proxy) as remote:
        assert "--tls-cert" in refusal(knock(remote, startup(user="by_scram")))["H"]
        with connect(proxy, "by_scram", password="secret") as local:
            assert (local.pgconn.ssl_in_use, value(local, IS_ENCRYPTED)) == (False, True)


def test_the_operator_can_admit_remote_clients_without_tls(postgres, tmp_path):
    url = f"{postgres.url()}?sslmode=require"
    with running_proxy(url, tmp_path / "data", "--client-tls", "allow") as proxy, Remote(proxy) as remote:
        connect(remote, "by_scram", password="secret").close()
