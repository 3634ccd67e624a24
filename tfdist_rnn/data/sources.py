"""The files that a `--data` flag names, opened as streams of bytes and unpacked on the way."""

import contextlib
import glob
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from natsort import natsorted
from xopen import xopen

from tfdist_rnn import storage
from tfdist_rnn.errors import InputError

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


class Source:
    """One file, which can be read any number of times. A pipe or a remote file is held in memory for that."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = storage.normalise(path)
        with self._as_input_error():
            on_disk = storage.is_local(self._path) and Path(self._path).is_file()
            self._in_memory = None if on_disk else storage.read_bytes(self._path)
            self.size = Path(self._path).stat().st_size if self._in_memory is None else len(self._in_memory)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Its content, which on disk may be compressed with gzip, bzip2, xz or Zstandard."""
        with self._as_input_error(), self._stored() as stored, _unpacked(stored) as file:
            try:
                yield file
            except Exception as error:  # Each decompressor has its own class of error.
                if file is stored or isinstance(error, ValueError | ImportError | MemoryError):
                    raise
                raise InputError(f"{self.name} is a damaged or incomplete archive: {error}.") from error

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def blocks(self, size: int) -> Iterator[bytes]:
        with self.open() as file:
            yield from iter(lambda: file.read(size), b"")

    def sha256(self) -> str:
        with self._as_input_error(), self._stored() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _stored(self) -> io.BufferedReader | io.BytesIO:
        """A file without a name, so that `xopen` goes by the content and not by a suffix that may be wrong."""
        return (
            os.fdopen(os.open(self._path, os.O_RDONLY), "rb")
            if self._in_memory is None
            else io.BytesIO(self._in_memory)
        )

    @contextlib.contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from error


def _unpacked(stored: io.BufferedReader | io.BytesIO) -> BinaryIO:
    """`xopen` takes any file that begins with "BZh" for bzip2, and a text may."""
    is_text = re.match(rb"BZh(?![1-9]1AY&SY)", stored.read(10))
    stored.seek(0)
    return stored if is_text else xopen(stored, "rb", threads=0)


def expand(given: str) -> list[str]:
    """The files of a comma-separated list of files, directories and patterns. A name that exists is taken whole."""
    path = storage.normalise(given)
    if not storage.is_local(path):
        return given.split(",")
    if os.path.isdir(path):  # noqa: PTH112 (`Path` raises on a list too long to be one name)
        return _files_under(given, Path(path))
    if os.path.exists(path):  # noqa: PTH110
        return [given]
    if "," in given:
        return [file for part in given.split(",") if part.strip() for file in expand(part.strip())] or [given]
    matches = _in_natural_order(glob.glob(path, recursive=True))  # noqa: PTH207 (`Path.glob` refuses a root)
    return [match for match in matches if Path(match).is_file()] or [given]


def _files_under(given: str, directory: Path) -> list[str]:
    def wanted(file: Path) -> bool:
        parts = file.relative_to(directory).parts
        hidden = any(
            part.startswith((".", "~$")) or part.endswith("~") or part.lower() in _SYSTEM_FILES for part in parts
        )
        return not hidden and file.is_file() and file.stat().st_size > 0

    files = _in_natural_order(str(file) for file in directory.rglob("*") if wanted(file))
    if not files:
        raise InputError(f"The directory {given} holds no files with anything in them.")
    return files


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """Puts "part2" before "part10". Letters outside ASCII are escaped, so that they sort by code point."""
    return natsorted(names, key=lambda name: os.fsencode(name).decode("ascii", "surrogateescape"))
