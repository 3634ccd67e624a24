"""Output files: never over the source, never over anything unasked, and whole or not at all."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfdist_rnn import storage
from tfdist_rnn.checkpoint.format import MANIFEST
from tfdist_rnn.errors import InputError
from tfdist_rnn.interop.arguments import Format, argument

_PARTS = re.compile(r"\.(index|meta|data(-\d+-of-\d+)?)")


def local_path(name: str, given: storage.PathLike) -> Path:
    text = storage.normalise(given)
    if not storage.is_local(text):
        raise InputError(f"{argument(name, text)} is not on a local disk. Use a local path, and copy the file.")
    return Path(text).absolute()


def files_of(path: Path) -> list[Path]:
    """What exists of a file or directory and its companions, such as the shards of a prefix."""
    names = storage.list_names(str(path.parent))
    companions = [name for name in names if name.startswith(path.name) and _PARTS.fullmatch(name[len(path.name) :])]
    return [each for each in (*map(path.with_name, sorted(companions)), path) if os.path.lexists(each)]


def require_free(name: str, path: Path, sources: list[Path], overwrite: bool) -> None:
    ours = {each.resolve() for each in (path, *files_of(path))}
    for source in (each.resolve() for given in sources for each in files_of(given.absolute())):
        if any(each.is_relative_to(source) or source.is_relative_to(each) for each in ours):
            raise InputError(
                f"{argument(name, str(path))} would change {source}, which is being read. Choose another path."
            )
    for each in files_of(path):
        if each.is_dir() and not any(each.iterdir()):
            continue
        if not overwrite:
            raise InputError(
                f"{each} exists. Choose another {argument(name)}, or add {argument('overwrite', True)} to replace it."
            )
        if each.is_dir() and not any((each / file).is_file() for file in ("saved_model.pb", MANIFEST)):
            raise InputError(f"{each} is a directory that is not an earlier export, so it is not replaced.")


def export_path(output: storage.PathLike, to: Format, sources: list[Path], overwrite: bool) -> Path:
    """Where an export will go, once it is known that it may."""
    path = local_path("output", output)
    if to == "tf1" and path.is_dir():
        path /= "model.ckpt"
    if to == "keras" and path.suffix != ".keras":
        advice = argument("output", f"{path.name}.keras")
        raise InputError(f"Keras loads a model only from a name that ends in .keras; use {advice}.")
    for each in (path, step_file(path)) if to == "onnx" else (path,):
        require_free("output", each, sources, overwrite)
    return path


def step_file(onnx_file: Path) -> Path:
    """An ONNX file has one graph, so the single-step form lies beside the whole-sequence one."""
    return onnx_file.with_name(f"{onnx_file.name.removesuffix('.onnx')}.step.onnx")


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
        for old in filter(os.path.lexists, {*files_of(path), *(path.with_name(each.name) for each in written)}):
            old.rename(replaced / old.name)
        for each in written:
            storage.rename(str(each), str(path.with_name(each.name)))
