"""The shared folder or bucket, with sets of Parquet files, each in a directory that is written once. Calls block."""

import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow
import pyarrow.fs
import pyarrow.parquet

from store.engine.errors import EngineError

_PREFIX = "files_"
BATCH_ROWS = 2_048  # Few, as rows can be wide, and Arrow's memory is outside the engine's limit.
ROW_GROUP_BYTES = 32 << 20
# How Spark and Arrow word a damaged file. Any other failure may be the network's, and the file whole.
DAMAGE = re.compile(
    r"PATH_NOT_FOUND|FILE_NOT_EXIST|checksum|page ?header|not a Parquet file|corrupt|EOFException", re.I
)


class Damaged(EngineError):
    """A file is missing or damaged. The directories to blame are picked out of `text`."""

    def __init__(self, text: str) -> None:
        super().__init__("a file in the cache location is missing or damaged")
        self.directories = set(re.findall(f"{_PREFIX}[0-9a-f]+", text))


@dataclass(frozen=True)
class Files:
    """A set of Parquet files. Readers are given each by name, so that a missing one is an error, not fewer rows."""

    directory: str
    names: tuple[str, ...]
    rows: int
    size: int
    serialized_schema: bytes

    @cached_property
    def schema(self) -> pyarrow.Schema:
        return pyarrow.ipc.read_schema(pyarrow.py_buffer(self.serialized_schema))


class Location:
    """One data directory's own part of the folder or bucket, so that proxies may share one."""

    def __init__(self, place: str, instance: str) -> None:
        """`place` is an absolute path or an s3:// URL."""
        self._filesystem: pyarrow.fs.FileSystem
        if is_bucket(place):
            self._filesystem, base = pyarrow.fs.FileSystem.from_uri(place)
            self._scheme, self._folder = "s3a://", None
        else:
            self._filesystem, base = pyarrow.fs.LocalFileSystem(), place
            self._scheme, self._folder = "file:", Path(place)
        self._root = f"{base.rstrip('/')}/pgwide_{instance}"
        self.url = self._scheme + self._root  # As Spark reads it, and without credentials.

    def prepare(self) -> None:
        """Create this proxy's part. Raises OSError if it cannot be written."""
        self._make(self._root)

    def new_directory(self) -> str:
        return f"{_PREFIX}{secrets.token_hex(8)}"

    def urls(self, files: Files) -> list[str]:
        return [f"{self.url}/{files.directory}/{name}" for name in files.names]

    @contextmanager
    def writer(self, directory: str, name: str, schema: pyarrow.Schema) -> Iterator[pyarrow.parquet.ParquetWriter]:
        self._make(f"{self._root}/{directory}")
        with pyarrow.parquet.ParquetWriter(
            path := f"{self._root}/{directory}/{name}.parquet",
            schema,
            self._filesystem,
            compression="snappy",
            write_page_checksum=True,
            store_decimal_as_integer=True,
            store_schema=False,
        ) as writer:
            yield writer
        self._share(path, 0o666)

    def seal(self, directory: str) -> Files:
        """Describe what has been written. A manifest may name it afterwards, so it is made durable first."""
        listed = self._filesystem.get_file_info(pyarrow.fs.FileSelector(f"{self._root}/{directory}"))
        found = sorted((each for each in listed if each.extension == "parquet"), key=lambda each: each.path)
        if not found:
            raise OSError(f"no file has come to {self.url}/{directory}")
        footers = (pyarrow.parquet.read_metadata(each.path, filesystem=self._filesystem) for each in found)
        rows = sum(footer.num_rows for footer in footers)
        schema = pyarrow.parquet.read_schema(found[0].path, filesystem=self._filesystem).remove_metadata()
        schema = pyarrow.schema(field.with_nullable(True) for field in schema)
        if self._folder:
            for path in (*(each.path for each in found), f"{self._root}/{directory}", self._root):
                _flush(path)
        names, size = tuple(each.base_name for each in found), sum(each.size or 0 for each in found)
        return Files(directory, names, rows, size, schema.serialize().to_pybytes())

    def batches(self, files: Files) -> Iterator[pyarrow.RecordBatch]:
        """Read the files' rows. Raises Damaged, at the latest after the last batch."""
        rows = 0
        try:
            for name in files.names:
                path = f"{self._root}/{files.directory}/{name}"
                with pyarrow.parquet.ParquetFile(
                    path, filesystem=self._filesystem, page_checksum_verification=True
                ) as file:
                    for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                        rows += batch.num_rows
                        yield batch
        except OSError as error:
            if isinstance(error, FileNotFoundError) or DAMAGE.search(str(error)):
                raise Damaged(files.directory) from error
            raise
        except pyarrow.ArrowInvalid as error:
            raise Damaged(files.directory) from error
        if rows != files.rows:
            raise Damaged(files.directory)

    def directories(self) -> set[str]:
        listed = self._filesystem.get_file_info(pyarrow.fs.FileSelector(self._root, allow_not_found=True))
        return {each.base_name for each in listed if each.base_name.startswith(_PREFIX)}

    def delete(self, directory: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_dir(f"{self._root}/{directory}")

    def delete_all(self) -> bool:
        """Delete this proxy's part, and return whether there was one."""
        if exists := self._filesystem.get_file_info(self._root).type == pyarrow.fs.FileType.Directory:
            self._filesystem.delete_dir(self._root)
        return exists

    def _make(self, path: str) -> None:
        self._filesystem.create_dir(path)
        self._share(path, 0o2777)

    def _share(self, path: str, bits: int) -> None:
        """Give a path the folder's permissions for owner and group, as Spark may run as another user."""
        if self._folder:
            os.chmod(path, self._folder.stat().st_mode & bits & ~stat.S_IRWXO)


def is_bucket(place: str) -> bool:
    return urlsplit(place).scheme == "s3"


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
