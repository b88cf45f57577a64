"""The `pgwide` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from catalog.definitions import DataDirectoryError
from proxy.demo import tour
from proxy.server import serve as run_server
from proxy.settings import StartupError, load_settings

app = typer.Typer(
    help="A PostgreSQL proxy that answers dashboard queries from wide tables, exactly.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(metavar: str, help_: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=help_, show_default=False)
    return option


@app.command()
def serve(
    upstream: Annotated[str | None, _option("URL", "The database to cache, and the role that loads it.")] = None,
    listen: Annotated[str | None, _option("HOST:PORT", "Where clients connect. Default: 127.0.0.1:6543.")] = None,
    data_dir: Annotated[Path | None, _option("DIR", "Definitions and cached data. Default: pgwide-data.")] = None,
    engine_memory: Annotated[str | None, _option("SIZE", "DuckDB spills to disk past this. Default: 4GB.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="PGWIDE_CONFIG", help="A TOML file of settings.")
    ] = None,
) -> None:
    """Run the proxy. Each option is also a PGWIDE_* variable and a key in the --config file."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        settings = load_settings(
            config, upstream=upstream, listen=listen, data_dir=data_dir, engine_memory=engine_memory
        )
        uvloop.run(run_server(settings))
    except (StartupError, DataDirectoryError) as error:
        typer.echo(f"pgwide: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from error


@app.command()
def demo(
    rows: Annotated[int, typer.Option(min=1, help="Rows in the fact table.")] = tour.DEFAULT_ROWS,
    listen: Annotated[str | None, _option("HOST:PORT", "Default: 127.0.0.1:6543, or any free port.")] = None,
) -> None:
    """Start a throwaway PostgreSQL with sample data, time some queries, and keep serving."""
    raise typer.Exit(tour.run(rows, listen))


def main() -> None:
    app(prog_name="pgwide")
