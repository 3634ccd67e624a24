"""Reads an `.npz` file, memory-mapped, and never unpickles anything in it."""

import shutil
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfdist_rnn.data.cache import cached
from tfdist_rnn.data.sources import Source
from tfdist_rnn.errors import InputError

NAMES = ("x", "y", "lengths", "sample_weight")
MAX_BYTES = 2**38


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """The arrays of `NAMES` that the file holds, in any letter case. A `.npy` file is `x` alone."""
    source = Source(path)

    def build(directory: Path) -> dict[str, Any]:
        try:
            with source.open() as file:
                if source.head(6) == b"\x93NUMPY":
                    _copy(source, "x", file, directory)
                else:
                    _unpack(source, zipfile.ZipFile(file), directory)
            return {}
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{path} is not a whole .npz file: {error}. Write it with numpy.savez(path, x=..., y=...)."
            ) from error

    return cached([source], "arrays", build).arrays


def _unpack(source: Source, archive: zipfile.ZipFile, directory: Path) -> None:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    wanted = {name.lower(): member for name, member in members.items() if name.lower() in NAMES}
    others = [name for name in members if name.lower() not in NAMES]
    # A misspelt "lengths" would otherwise turn padding into data.
    alike = [name for name in others if "len" in name.lower() or "mask" in name.lower()]
    if "x" not in wanted or len(wanted) + len(others) < len(members) or (alike and "lengths" not in wanted):
        raise InputError(
            f"{source.name} holds {', '.join(list(members)[:20]) or 'nothing'}. The names that are read are "
            f"{', '.join(NAMES)}: write it with numpy.savez(path, x=..., y=..., lengths=...)."
        )
    if sum(member.file_size for member in wanted.values()) > MAX_BYTES:
        raise InputError(f"{source.name} unpacks to more than {MAX_BYTES // 2**30} GiB, which is the limit.")
    for name, member in wanted.items():
        with archive.open(member) as file:
            _copy(source, name, file, directory)


def _copy(source: Source, name: str, file: IO[bytes], directory: Path) -> None:
    target = directory / f"{name}.npy"
    with target.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    try:
        np.load(target, "r", allow_pickle=False)
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
        raise InputError(
            f"In {source.name}, {name} holds Python objects, and loading those could run code. Pad the sequences to "
            "one length, save them as one array of numbers, and add their `lengths`."
        ) from error
