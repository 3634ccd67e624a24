"""File operations on a local disk, made durable with fsync, or on any `scheme://` path, through `tf.io.gfile`."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

PathLike = str | os.PathLike[str]


def is_local(path: str) -> bool:
    return not re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path)


def normalise(path: PathLike) -> str:
    text = os.fspath(path).removeprefix("file://")
    return str(Path(text).expanduser()) if is_local(text) else text.rstrip("/")


def join(directory: str, *names: str) -> str:
    return str(Path(directory, *names)) if is_local(directory) else "/".join([directory, *names])


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """`tf.io.gfile`, raising the same errors as local files do."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def exists(path: str) -> bool:
    if is_local(path):
        return Path(path).exists()
    with _gfile() as gfile:
        return gfile.exists(path)


def list_names(directory: str) -> list[str]:
    """The entries of a directory, or none where there is no directory."""
    if is_local(directory):
        return [entry.name for entry in Path(directory).iterdir()] if Path(directory).is_dir() else []
    with _gfile() as gfile:
        return [name.rstrip("/") for name in gfile.listdir(directory)] if gfile.isdir(directory) else []


def make_directory(path: str) -> None:
    if not is_local(path):
        with _gfile() as gfile:
            gfile.makedirs(path)
    elif not Path(path).is_dir():
        make_directory(str(Path(path).parent))
        Path(path).mkdir(exist_ok=True)
        _sync_directory(Path(path).parent)


@contextlib.contextmanager
def _opened(path: str, mode: Literal["rb", "wb", "ab"]) -> Iterator[IO[bytes]]:
    if is_local(path):
        with Path(path).open(mode) as file:
            yield file
    else:
        with _gfile() as gfile, gfile.GFile(path, mode) as file:
            yield file


def read_bytes(path: str) -> bytes:
    with _opened(path, "rb") as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    if path.startswith("ram://"):  # TensorFlow's in-memory file system may append where it is told to overwrite.
        remove(path)
    with _opened(path, "wb") as file:
        file.write(data)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def append_bytes(path: str, data: bytes) -> None:
    with _opened(path, "ab") as file:
        file.write(data)


def replace_bytes(path: str, data: bytes) -> None:
    """Rewrites a file so that a crash leaves the old content or the new."""
    if not is_local(path):
        write_bytes(path, data)  # An object store shows a file only once it is whole.
        return
    write_bytes(f"{path}.partial", data)
    rename(f"{path}.partial", path)


def rename(source: str, target: str) -> None:
    """Local paths only. Once it returns, the new name survives a power cut."""
    if Path(source).is_dir():
        _sync_directory(Path(source))
    Path(source).replace(target)
    _sync_directory(Path(target).parent)


def remove(path: str) -> None:
    """Removes a file or a whole directory, if it is there."""
    if not is_local(path):
        with contextlib.suppress(FileNotFoundError), _gfile() as gfile:
            (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)
    elif Path(path).is_dir() and not Path(path).is_symlink():
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a directory.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
