"""Reading `--upstream` as libpq would. No error quotes the URL, which may hold a password."""

import configparser
import os
import re
import ssl
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

_ESCAPE = "if the password has special characters, escape them"
_TLS_VARIABLES = {
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrl": "PGSSLCRL",
    "sslnegotiation": "PGSSLNEGOTIATION",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
}


class SslMode(StrEnum):
    DISABLE = "disable"
    ALLOW = "allow"
    PREFER = "prefer"
    REQUIRE = "require"
    VERIFY_CA = "verify-ca"
    VERIFY_FULL = "verify-full"

    @property
    def demands_tls(self) -> bool:
        return self not in (SslMode.DISABLE, SslMode.ALLOW, SslMode.PREFER)


@dataclass(frozen=True)
class UpstreamUrl:
    host: str
    port: int
    sslmode: SslMode
    tls_options: dict[str, str]  # How the server is checked. The service role's own certificate is not among them.
    for_service: str = field(repr=False)  # With those options spelled out, so that asyncpg and libpq agree on them.

    @classmethod
    def parse(cls, url: str) -> Self:
        # asyncpg takes these as they stand, and libpq would refuse them with an error that quotes the password.
        url = re.sub(r"%(?![0-9A-Fa-f]{2})| ", lambda match: quote(match[0]), url.strip())
        parts, options = _split(url)
        host, port = _address(parts, options)
        tls_options = _tls_options(options)
        try:
            sslmode = SslMode(tls_options.get("sslmode", SslMode.PREFER))
        except ValueError:
            raise ValueError(f"sslmode must be one of {', '.join(SslMode)}") from None
        if tls_options.get("sslnegotiation") == "direct" and not sslmode.demands_tls:
            raise ValueError("sslnegotiation=direct needs sslmode=require, verify-ca or verify-full")
        if added := {name: value for name, value in tls_options.items() if options.get(name) != value}:
            url += ("&" if parts.query else "" if url.endswith("?") else "?") + urlencode(added, quote_via=quote)
        return cls(host, port, SslMode.DISABLE if host.startswith("/") else sslmode, tls_options, url)


def _split(url: str) -> tuple[SplitResult, dict[str, str]]:
    """A password's unescaped delimiter would turn the rest of it into a host or a database, which errors name."""
    if not url.lower().startswith(("postgresql://", "postgres://")):
        raise ValueError("expected a URL such as postgresql://role@host:5432/database")
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, strict_parsing=True))
    except ValueError:
        raise ValueError(f"the URL is not valid; {_ESCAPE}") from None
    if parts.netloc.count("@") > 1 or "#" in url or (":" in parts.netloc and "@" in parts.path):
        raise ValueError(f"the URL is not valid; {_ESCAPE}")
    return parts, options


def _address(parts: SplitResult, options: dict[str, str]) -> tuple[str, int]:
    authority = parts.netloc.rpartition("@")[2]
    # A socket directory is written escaped, and `hostname` would fold its case.
    written = unquote(authority.partition(":")[0]) if authority.startswith("%") else parts.hostname
    host = written or options.get("host") or os.environ.get("PGHOST")
    if not host or "," in host + authority:
        raise ValueError("the URL must name exactly one host")
    try:
        return host, parts.port or int(options.get("port") or os.environ.get("PGPORT") or 5432)
    except ValueError:
        raise ValueError(f"the URL's port is not valid; {_ESCAPE}") from None


def _tls_options(options: dict[str, str]) -> dict[str, str]:
    """The URL overrides the service file, which overrides the environment."""
    service = _service(options.get("service") or os.environ.get("PGSERVICE"))
    found = {
        name: value
        for name, variable in _TLS_VARIABLES.items()
        if (value := options.get(name) or service.get(name) or os.environ.get(variable))
    }
    if found.get("sslrootcert") == "system":
        if found.setdefault("sslmode", SslMode.VERIFY_FULL) != SslMode.VERIFY_FULL:
            raise ValueError("sslrootcert=system needs sslmode=verify-full")
        if not (bundle := ssl.get_default_verify_paths().cafile):
            raise ValueError("sslrootcert=system found no certificates: set SSL_CERT_FILE")
        found["sslrootcert"] = bundle
    return found


def _service(name: str | None) -> dict[str, str]:
    if not name:
        return {}
    services = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        services.read(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"), encoding="utf-8")
    except (configparser.Error, UnicodeError):
        raise ValueError("the connection service file is not valid") from None
    return dict(services[name]) if name in services else {}
