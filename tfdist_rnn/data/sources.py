"""The files that a `--data` flag names, opened as streams of bytes and unpacked on the way."""

import bz2
import contextlib
import glob
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfdist_rnn import storage
from tfdist_rnn.errors import InputError

_UNPACKERS: list[tuple[bytes, Callable[..., Any]]] = [
    (rb"\x1f\x8b\x08", gzip.open),
    (rb"BZh[1-9]1AY&SY", bz2.open),
    (rb"\xfd7zXZ\x00", lzma.open),
]
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


class Source:
    """One file, which can be read any number of times. A pipe or a remote file is held in memory for that."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = storage.normalise(path)
        with self._explained():
            on_disk = storage.is_local(self._path) and Path(self._path).is_file()
            self._held = None if on_disk else storage.read_bytes(self._path)
            self.size = Path(self._path).stat().st_size if self._held is None else len(self._held)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Its content, which on disk may be compressed with gzip, bzip2 or xz."""
        with self._explained(), self._stored() as file:
            start = file.read(16)
            file.seek(0)
            unpack = next((unpack for signature, unpack in _UNPACKERS if re.match(signature, start)), None)
            if unpack is None:
                yield file
                return
            try:
                with unpack(file) as unpacked:
                    yield unpacked
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise InputError(f"{self.name} is a damaged or incomplete archive: {error}.") from error

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def blocks(self, size: int) -> Iterator[bytes]:
        with self.open() as file:
            yield from iter(lambda: file.read(size), b"")

    def sha256(self) -> str:
        with self._explained(), self._stored() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _stored(self) -> Any:
        return Path(self._path).open("rb") if self._held is None else io.BytesIO(self._held)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from error


def expand(given: str) -> list[str]:
    """The files of a comma-separated list of files, directories and patterns. A name that exists is taken whole."""
    path = storage.normalise(given)
    if not storage.is_local(path):
        return given.split(",")
    if _is_directory(path):
        return _files_under(given, Path(path))
    if _exists(path):
        return [given]
    if "," in given:
        return [file for part in given.split(",") if part.strip() for file in expand(part.strip())] or [given]
    matches = sorted(glob.glob(path, recursive=True), key=_natural)  # noqa: PTH207 (`Path.glob` refuses a root)
    return [match for match in matches if Path(match).is_file()] or [given]


def _exists(path: str) -> bool:
    with contextlib.suppress(OSError):  # A long list of names is too long to be one name.
        return Path(path).exists()
    return False


def _is_directory(path: str) -> bool:
    return _exists(path) and Path(path).is_dir()


def _files_under(given: str, directory: Path) -> list[str]:
    def wanted(file: Path) -> bool:
        parts = file.relative_to(directory).parts
        hidden = any(part.startswith((".", "~$")) or part.endswith("~") or part.lower() in _LITTER for part in parts)
        return not hidden and file.is_file() and file.stat().st_size > 0

    files = sorted((str(file) for file in directory.rglob("*") if wanted(file)), key=_natural)
    if not files:
        raise InputError(f"The directory {given} holds no files with anything in them.")
    return files


def _natural(name: str) -> list[Any]:
    """Puts "part2" before "part10", the same way on every system."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]
