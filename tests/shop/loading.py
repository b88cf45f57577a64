"""Filling a database with the shop, and giving it one of the sets of caches in `setups/`."""

import subprocess
from pathlib import Path

DIRECTORY = Path(__file__).parent
FACT_ROWS = 25_000


def load_shop(db, rows=FACT_ROWS):
    psql = [db.server.bin_dir / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]
    # The file is UTF-8 whatever the locale of whoever runs the tests.
    script = [
        f"--set=rows={rows}",
        "--command=SET client_encoding = UTF8",
        f"--file={DIRECTORY / 'shop.sql'}",
    ]
    subprocess.run([*psql, *script, db.url], check=True, stdin=subprocess.DEVNULL)


def create_caches(db, setup):
    """Each setup starts by dropping the caches of the others."""
    script = (DIRECTORY / "setups" / f"{setup}.sql").read_text(encoding="utf-8")
    for statement in filter(str.strip, script.split(";\n")):
        db.proxied.must(statement.strip())
