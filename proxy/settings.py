"""Settings. Each is a flag, a PGWIDE_* variable and a TOML key, which override one another in that order."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from store.replication.options import SlotKind

_UNITS = {"kb": 1 << 10, "mb": 1 << 20, "gb": 1 << 30, "tb": 1 << 40}


class StartupError(Exception):
    """The proxy cannot start. The message is one line, for the operator."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object) -> Address:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+)):(\d{1,5})", str(text).strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(f'expected HOST:PORT, such as 127.0.0.1:6543, not "{text}"')
    return Address(match[1] or match[2], int(match[3]))


def _size(least_megabytes: int) -> BeforeValidator:
    def parse(text: object) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]b)", str(text).strip().lower())
        if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < least_megabytes << 20:
            raise ValueError(f'expected a size of at least {least_megabytes}MB, such as 4GB, not "{text}"')
        return size

    return BeforeValidator(parse)


def _upstream_address(url: str) -> Address:
    """Never quotes the URL, which may hold a password."""
    parts = urlsplit(url)
    options = {name: values[-1] for name, values in parse_qs(parts.query).items()}
    if parts.scheme not in ("postgresql", "postgres"):
        raise ValueError("expected a URL such as postgresql://role@host:5432/database")
    if options.get("sslmode", os.environ.get("PGSSLMODE")) in ("require", "verify-ca", "verify-full"):
        raise ValueError("sslmode demands TLS, and clients' connections to PostgreSQL do not use it")
    authority = parts.netloc.rpartition("@")[2]
    # A socket directory is written escaped, and `hostname` would fold its case.
    written = unquote(authority.partition(":")[0]) if authority.startswith("%") else parts.hostname
    host = written or options.get("host") or os.environ.get("PGHOST")
    if not host or "," in host + authority:
        raise ValueError("the URL must name exactly one host")
    try:
        return Address(host, parts.port or int(options.get("port") or os.environ.get("PGPORT") or 5432))
    except ValueError:
        raise ValueError("the URL's port is not valid; if the password has special characters, escape them") from None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PGWIDE_", extra="forbid", frozen=True)

    upstream: SecretStr
    listen: Annotated[Address, NoDecode, BeforeValidator(parse_address)] = Address("127.0.0.1", 6543)
    data_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Path("pgwide-data")
    engine_memory: Annotated[int, _size(128)] = "4GB"  # type: ignore[assignment]
    slot: Annotated[SlotKind, BeforeValidator(lambda text: str(text).strip().lower())] = SlotKind.AUTO
    max_slot_lag: Annotated[int, _size(1)] = "4GB"  # type: ignore[assignment]
    publication: str | None = None

    @field_validator("upstream")
    @classmethod
    def _check_upstream(cls, url: SecretStr) -> SecretStr:
        _upstream_address(url.get_secret_value())
        return url

    @property
    def upstream_address(self) -> Address:
        return _upstream_address(self.upstream.get_secret_value())


def load_settings(config: Path | None, **flags: object) -> Settings:
    values: dict[str, Any] = {}
    if config:
        try:
            document = tomllib.loads(config.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise StartupError(f'cannot read "{config}": {getattr(error, "strerror", None) or error}') from error
        values = {key.replace("-", "_"): value for key, value in document.items()}
    values |= EnvSettingsSource(Settings)() | {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: each["type"] != "missing")
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            message = f"no {name} is set: pass --{name}, or set PGWIDE_{name.upper()}"
        elif problem["type"] == "extra_forbidden":
            message = f'unknown setting "{name}" in "{config}": the settings are {", ".join(Settings.model_fields)}'
        else:
            message = f"invalid {name.replace('_', '-')}: {problem['msg'].removeprefix('Value error, ')}"
        raise StartupError(message) from None
