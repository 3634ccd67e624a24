"""Recognises a checkpoint by its content, from a file, a directory, a prefix or any one of its files."""

import collections
import contextlib
import functools
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tfdist_rnn import runtime, storage
from tfdist_rnn.checkpoint.background import wait_for_writes
from tfdist_rnn.checkpoint.format import GROUPS, MANIFEST
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop import extras, narrow_floats, pairing, remote
from tfdist_rnn.interop.arguments import Hints, argument
from tfdist_rnn.interop.failures import reading
from tfdist_rnn.interop.readers import descriptions, keras3, keras_hdf5, own, pytorch
from tfdist_rnn.interop.readers.files import head_of
from tfdist_rnn.interop.remote import BUNDLE_PART, SAVED_MODEL
from tfdist_rnn.interop.source import ModelFile, natural_key
from tfdist_rnn.interop.stored import Rnn

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_MOST_LAYERS_TO_PERMUTE = 7
_KNOWN = (
    "a TensorFlow checkpoint, SavedModel or frozen graph, a Keras .h5, .keras or .weights.h5 file, a PyTorch or "
    "safetensors state dict, an ONNX file, or a tfdist_rnn checkpoint"
)
_Reader = Callable[[ModelFile], None]
_Found = tuple[_Reader, Path]


def _tensorflow_reader(name: str) -> _Reader:
    """TensorFlow is imported only once a file needs it."""

    def read(source: ModelFile) -> None:
        runtime.import_tensorflow()
        from tfdist_rnn.interop.readers import tensorflow_files

        getattr(tensorflow_files, name)(source)

    return read


_read_saved_model = _tensorflow_reader("read_saved_model")


def _read_onnx(source: ModelFile) -> None:
    extras.require("onnx", f"{source.path} is an ONNX file, and reading it")
    from tfdist_rnn.interop.probing import onnx_runtime
    from tfdist_rnn.interop.readers import onnx_nodes

    onnx_nodes.read(source)
    source.observe = lambda: (onnx_runtime.observe(source.onnx, source.rnns), [])


@contextlib.contextmanager
def opened(
    path: storage.PathLike, hints: Hints | None = None, *, quick: bool = False, title: str = ""
) -> Iterator[ModelFile]:
    text = storage.normalise(path)
    wait_for_writes(text)
    with contextlib.ExitStack() as resources:
        mirror = None if storage.is_local(text) else resources.enter_context(remote.mirror_for(text))
        with reading(text):
            reader, found = _recognise(remote.fetch_checkpoint(mirror, text) if mirror else Path(text))
            if mirror:
                remote.fetch_bundle(mirror, found)
            source = ModelFile(path=found, hints=hints or Hints(), resources=resources, quick=quick, title=title)
            if mirror:
                source.fetch = functools.partial(remote.fetch_beside, mirror)
            if reader is _read_description:
                source = pairing.with_weights(source, _weights_beside(found))
            else:
                reader(source)
                source = pairing.with_description(source, found, reader)
            source.remote_path = mirror.named_remotely(source.path) if mirror else ""
        narrow_floats.mark_scaled(source)
        _name_layers(source)
        _order_layers(source)
        yield source


def _read_description(_: ModelFile) -> None:
    """Stands for the reader of whichever weights turn out to be beside it."""


def _weights_beside(description: Path) -> dict[Path, _Reader]:
    found = dict.fromkeys(_bundles(description.parent), _tensorflow_reader("read_checkpoint"))
    for path in description.parent.iterdir():
        reader = _reader_if_checkpoint(path)
        if reader and reader in (keras_hdf5.read, keras3.read_shards) and not keras3.index_of(path):
            found[path] = reader
    return found


def _recognise(path: Path) -> _Found:
    if path.is_dir():
        return _recognise_directory(path)
    prefix = path.with_name(BUNDLE_PART.sub("", path.name) or path.name)
    if prefix.name == "variables" and _is_saved_model(prefix.absolute().parent.parent):
        return _read_saved_model, prefix.absolute().parent.parent
    if (prefix != path and path.exists()) or (not path.exists() and path in _bundles(path.parent)):
        return _tensorflow_reader("read_checkpoint"), prefix
    if not path.exists():
        nearby = ", ".join(each.name for each in _bundles(path.parent)[-5:])
        hint = f" The directory has these checkpoints: {nearby}." if nearby else ""
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.{hint}")
    beside_graph = (*SAVED_MODEL, "keras_metadata.pb", "fingerprint.pb")
    if path.name in beside_graph and _is_saved_model(path.parent):
        return _read_saved_model, path.parent
    if path.name in (MANIFEST, *(f"{group}.safetensors" for group in GROUPS)) and own.holds_checkpoint(path.parent):
        return own.read, path.parent
    if path.name in ("checkpoint", "metrics.jsonl") and head_of(path).startswith((b"model_checkpoint_path", b"{")):
        return _recognise_directory(path.parent)
    if path.name in ("config.json", "metadata.json") and _is_unzipped_archive(path.parent):
        return keras3.read_directory, path.parent
    reader = _reader_of_file(path) or (_read_description if descriptions.is_description(path) else None)
    if reader is None:
        raise CheckpointError(f"{path} is not a checkpoint: {_looks_like(path)}. Give {_KNOWN}.")
    return reader, path


def _reader_of_file(path: Path) -> _Reader | None:
    head = head_of(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return keras_hdf5.read
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        return keras3.read_archive if "config.json" in names else pytorch.read_pickle if "data.pkl" in names else None
    if head[8:10] in (b'{"', b"{}", b"{ ") and head[6:8] == b"\0\0":
        return pytorch.read_safetensors
    if re.match(rb"\x80[\x02-\x05]", head):
        return pytorch.read_pickle
    if head.startswith(b"{") and b'"weight_map"' in head and path.name.endswith(".weights.json"):
        return keras3.read_shards
    if head_of(path, from_end=len(_TABLE_MAGIC)) == _TABLE_MAGIC:
        return _tensorflow_reader("read_checkpoint")
    # An ONNX model opens with its version, from 3 on, and another of its fields.
    if re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", head):
        return _read_onnx
    # A GraphDef opens with a node, and that with its name.
    if re.match(rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\n|\s*node\s*\{", head):
        return _tensorflow_reader("read_frozen_graph")
    return None


def _looks_like(path: Path) -> str:
    head = head_of(path)
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or head[257:262] == b"ustar":
        return "it is an archive, which may hold one once unpacked"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, as a failed download leaves"
    if head[4:8] == b"TFL3":
        return "TFLite files are written, but not read"
    return "its format is not recognised"


def _recognise_directory(path: Path) -> _Found:
    if own.holds_checkpoint(path):
        return own.read, path
    if _is_saved_model(path):
        return _read_saved_model, path
    if _is_unzipped_archive(path):
        return keras3.read_directory, path
    bundles = _bundles(path)
    if (path / "checkpoint").is_file():
        # TensorFlow's note of the latest checkpoint often names a directory on another machine.
        latest = re.match(rb'model_checkpoint_path: ".*?([^/\\"]+)"', head_of(path / "checkpoint"))
        bundles = [each for each in bundles if latest and each.name.encode() == latest[1]] or bundles
    if len({re.sub(r"\d+", "", each.name) for each in bundles}) == 1:
        return _recognise(bundles[-1])
    entries = sorted(path.iterdir())
    found = bundles or [each for each in entries if _is_saved_model(each) or _reader_if_checkpoint(each)]
    # An ONNX file beside another checkpoint is an export of it, as a step form is of the whole-sequence one.
    found = [each for each in found if not each.name.endswith(".step.onnx")] or found
    found = [each for each in found if _reader_if_checkpoint(each) is not _read_onnx] or found
    if len(found) == 1:
        return _recognise(found[0])
    if found:
        names = ", ".join(each.name for each in found[:8])
        raise CheckpointError(f"{path} holds several checkpoints: {names}. Give one of them.")
    if len(entries) == 1 and entries[0].is_file():
        return _recognise(entries[0])
    raise CheckpointError(f"There is no checkpoint in {path}. Give {_KNOWN}.")


def _reader_if_checkpoint(path: Path) -> _Reader | None:
    try:
        return _reader_of_file(path) if path.is_file() else None
    except (CheckpointError, OSError, zipfile.BadZipFile):
        return None


def _is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in SAVED_MODEL)


def _is_unzipped_archive(path: Path) -> bool:
    return (path / "config.json").is_file() and (path / "model.weights.h5").is_file()


def _bundles(directory: Path) -> list[Path]:
    """The prefixes of the TensorFlow checkpoints in a directory, oldest first."""
    names = storage.list_names(str(directory))
    prefixes = {BUNDLE_PART.sub("", name) for name in names if re.search(r".\.(index|data-\d+-of-\d+)$", name)}
    return [directory / prefix for prefix in sorted(prefixes, key=natural_key)]


def _name_layers(source: ModelFile) -> None:
    for rnn in (*source.rnns, *source.second_copy):
        rnn.name = rnn.name or rnn.path
    counts = collections.Counter(rnn.name for rnn in source.rnns)
    for rnn in source.rnns:
        rnn.name = rnn.path if counts[rnn.name] > 1 else rnn.name


def _order_layers(source: ModelFile) -> None:
    """Where a file keeps no order, layers go by name, unless only another order lets each feed the next."""
    if source.ordered:
        return
    source.layers.sort(key=lambda layer: natural_key(layer.path))
    rnns = source.rnns
    if len(rnns) < 2:
        return
    orders = itertools.permutations(rnns) if len(rnns) <= _MOST_LAYERS_TO_PERMUTE else ()
    chained = iter(next((order for order in orders if first_misfit(order) is None), rnns))
    source.layers = [next(chained) if isinstance(layer, Rnn) else layer for layer in source.layers]
    source.assumptions.append(
        "The file keeps no order of layers, so they are ordered by name and width. "
        f"{argument('rnn', 'NAME,NAME')} gives another."
    )


def first_misfit(rnns: Sequence[Rnn]) -> tuple[Rnn, Rnn] | None:
    """The first two neighbours of which one cannot feed the other."""
    return next(
        (pair for pair in itertools.pairwise(rnns) if pair[0].spec.output_size != pair[1].spec.input_size), None
    )
