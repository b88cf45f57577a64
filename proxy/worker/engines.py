"""Opening the backend that the settings name. Spark's client is optional, and is imported only if it is wanted."""

import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow

from proxy.config.settings import EMBEDDED, Settings, StartupError
from store.backends.embedded import EmbeddedBackend
from store.backends.spark.location import Location
from store.engine.database import Engine
from store.engine.errors import EngineError
from store.maintenance.backend import Backend

_LAST_LOCATION = "location"


def open_backend(settings: Settings, instance: str, engine: Engine) -> Backend:
    if (url := settings.engine.get_secret_value()) == EMBEDDED:
        return EmbeddedBackend(engine)
    with _importing_spark():
        from store.backends.spark.backend import SparkBackend
    with _using_location():
        (location := _location(settings, instance)).prepare()
        (settings.data_dir / _LAST_LOCATION).write_text(location.url, encoding="utf-8")
    return SparkBackend(engine, url, location, settings.local_rows)


def spark_problem(settings: Settings) -> str | None:
    """The problem, if any, that would keep a cache from being built on Spark. It blocks."""
    try:
        with _importing_spark():
            from store.backends.spark.trial import try_out
        with _using_location():
            (location := _location(settings, f"trial_{secrets.token_hex(6)}")).prepare()
            try:
                try_out(settings.engine.get_secret_value(), location)
            finally:
                location.delete_all()
    except (StartupError, EngineError) as error:
        return str(error)
    return None


def clean_location(settings: Settings, instance: str) -> Iterator[str]:
    """Delete this proxy's files in the cache location. Yields what was done, and where any others were left."""
    note = settings.data_dir / _LAST_LOCATION
    with _using_location():
        last = note.read_text(encoding="utf-8") if note.exists() else None
        if settings.cache_location:
            location = _location(settings, instance)
            if location.delete_all():
                yield f'deleted "{location.url}"'
            if last == location.url:
                note.unlink()
    if note.exists():
        yield f'kept the cached rows in "{last}": to delete them, give its --engine and --cache-location'


def _location(settings: Settings, instance: str) -> Location:
    assert settings.cache_location
    return Location(settings.cache_location.get_secret_value(), instance)


@contextmanager
def _importing_spark() -> Iterator[None]:
    warnings.filterwarnings("ignore", module="pyspark")  # It warns of pandas, which is not used, and of retries.
    try:
        yield
    except ImportError as error:
        message = "the Spark engine is not installed: in pgwide's source directory, run pip install '.[spark]'"
        raise StartupError(message) from error


@contextmanager
def _using_location() -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowInvalid:  # Its message quotes the URL, with any credentials.
        raise StartupError("cannot read the URL of the cache location: percent-encode any / or + in a key") from None
    except (OSError, pyarrow.ArrowException) as error:
        reason = re.sub(r"Detail: \[errno \d+\] ", "", getattr(error, "strerror", None) or str(error))
        raise StartupError(f"cannot use the cache location: {reason}") from error
