"""Finds PostgreSQL's server programs, which most systems keep off the PATH."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST_VERSION = 14
BIN_VARIABLE = "PGWIDE_PG_BIN"

_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",  # Debian, Ubuntu
    "usr/pgsql-*/bin",  # RHEL and its relatives
    "opt/homebrew/opt/postgresql*/bin",  # Homebrew on Apple silicon
    "usr/local/opt/postgresql*/bin",  # Homebrew on Intel
    "Applications/Postgres.app/Contents/Versions/*/bin",
    "usr/local/pgsql/bin",  # built from source
)

_HOW_TO_INSTALL = f"""\
Install them with one of:
  Debian, Ubuntu   sudo apt-get install postgresql
  Fedora, RHEL     sudo dnf install postgresql-server
  macOS            brew install postgresql@17
  conda            conda install -c conda-forge postgresql
or set {BIN_VARIABLE} to the directory that holds initdb and postgres."""


class ServerError(RuntimeError):
    """A throwaway server cannot run. The message is fit to show to a user."""


def find_programs() -> Path:
    """The directory that holds `initdb` and `postgres`, of a version that pgwide supports."""
    if chosen := os.environ.get(BIN_VARIABLE):
        directory = Path(chosen).expanduser().absolute()
        version = major_version(directory)
        if version >= OLDEST_VERSION:
            return directory
        found = f"holds PostgreSQL {version}" if version else "holds no working initdb and postgres"
        raise ServerError(
            f"{BIN_VARIABLE} is {chosen}, which {found}; "
            f"the server programs of PostgreSQL {OLDEST_VERSION} or later are needed.\n{_HOW_TO_INSTALL}"
        )
    for directory in _candidates():
        if major_version(directory) >= OLDEST_VERSION:
            return directory
    raise ServerError(f"the server programs of PostgreSQL {OLDEST_VERSION} or later were not found.\n{_HOW_TO_INSTALL}")


def major_version(directory: Path) -> int:
    """The major version of the server in `directory`, or 0 if it holds none that runs."""
    if not os.access(directory / "initdb", os.X_OK):
        return 0
    number = re.search(r"\(PostgreSQL\) (\d+)", _output_of(directory / "postgres", "--version"))
    return int(number[1]) if number else 0


def conda_prefix() -> Path:
    """Where a private copy from conda-forge lives."""
    # Root runs the server as another user, who could not enter a virtual environment under /root.
    return Path("/opt/pgwide" if os.geteuid() == 0 else sys.prefix) / "postgresql"


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if bin_dir := _output_of("pg_config", "--bindir"):
        yield Path(bin_dir)
    for pattern in _USUAL_PLACES:
        yield from sorted(Path("/").glob(pattern), key=major_version, reverse=True)
    yield conda_prefix() / "bin"


def _output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
