"""Output files: never over the source, never over anything unasked, and whole or not at all."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfdist_rnn import storage
from tfdist_rnn.checkpoint.format import MANIFEST
from tfdist_rnn.errors import InputError

_PARTS = re.compile(r"\.(index|meta|data(-\d+-of-\d+)?)")


def local_path(flag: str, given: str) -> Path:
    text = storage.normalise(given)
    if not storage.is_local(text):
        raise InputError(f"{flag}={given} is not on a local disk. Use a local path, and copy the file.")
    return Path(text).absolute()


def files_of(path: Path) -> list[Path]:
    """What exists of a file or directory and its companions, such as the shards of a prefix."""
    names = storage.list_names(str(path.parent))
    companions = [name for name in names if name.startswith(path.name) and _PARTS.fullmatch(name[len(path.name) :])]
    return [path.with_name(name) for name in sorted(companions)] + [path] * (path.exists() or path.is_symlink())


def require_free(flag: str, path: Path, sources: list[Path], overwrite: bool) -> None:
    ours = {each.resolve() for each in (path, *files_of(path))}
    for source in (each.resolve() for given in sources for each in files_of(given.absolute())):
        if any(each.is_relative_to(source) or source.is_relative_to(each) for each in ours):
            raise InputError(f"{flag}={path} would change {source}, which is being read. Choose another path.")
    for each in files_of(path):
        if each.is_dir() and not any(each.iterdir()):
            continue
        if not overwrite:
            raise InputError(f"{each} exists. Choose another {flag}, or add --overwrite to replace it.")
        if each.is_dir() and not any((each / name).is_file() for name in ("saved_model.pb", MANIFEST)):
            raise InputError(f"{each} is a directory that is not an earlier export, so it is not replaced.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path of the same name in a scratch directory. All that is written there moves if the block ends well."""
    storage.make_directory(str(path.parent))
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as scratch:
        draft, replaced = Path(scratch, "new", path.name), Path(scratch, "old")
        draft.parent.mkdir()
        replaced.mkdir()
        yield draft
        written = sorted(draft.parent.iterdir())
        for old in {*files_of(path), *(path.with_name(each.name) for each in written)}:
            if old.exists() or old.is_symlink():
                old.rename(replaced / old.name)
        for each in written:
            storage.rename(str(each), str(path.with_name(each.name)))
