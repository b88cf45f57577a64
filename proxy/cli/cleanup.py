"""`pgwide cleanup`: removing what pgwide created, except the definitions, which are the user's."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing

from catalog.definitions import DataDirectory
from proxy.config.settings import Settings
from proxy.worker.engines import clean_location
from proxy.worker.main import opened_upstream
from store.engine.database import delete_files
from store.materialize.parquet import files_in
from store.replication.cleanup import clean_up


async def remove_everything(settings: Settings, say: Callable[[str], None]) -> None:
    """Remove slots and cached rows, unless a proxy runs on the data directory.

    Other stopped proxies lose only their warm restart.
    """
    with ExitStack() as stack:
        if has_directory := settings.data_dir.is_dir():
            directory = stack.enter_context(closing(DataDirectory(settings.data_dir)))
        async with opened_upstream(settings) as upstream, upstream.connection() as (connection, _):
            async for name, removed in clean_up(connection):
                say(f"dropped {name}" if removed else f"kept {name}: a running pgwide uses it")
        if has_directory and delete_files(settings.data_dir):
            say(f'deleted the cached rows in "{settings.data_dir}"')
        for line in clean_location(settings, directory.instance()) if has_directory else ():
            say(line)
        for file in files_in(settings.data_dir):
            shutil.rmtree(file.parent)
            say(f'deleted "{file}"')
    say(f'database "{upstream.database}" holds nothing of a stopped pgwide')
