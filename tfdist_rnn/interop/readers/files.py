"""Checks and containers that several readers share."""

import functools
import importlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.stored import Tensor

MAX_CONFIG_BYTES = 256 << 20
MAX_NESTING = 64
MAX_COMPRESSION = 200  # Trained weights shrink by less than half, and heavily pruned ones about 20 times.
_SAFETENSORS_TYPES = {"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"}
_SAFETENSORS_TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_TYPES |= {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


def head_of(path: Path, from_end: int = 0) -> bytes:
    """The first bytes of a file, or its last. Refuses an empty file or a Git LFS pointer."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "is missing"
        raise CheckpointError(f"{path} {cause}. Copy every file of the checkpoint.")
    with path.open("rb") as file:
        head = file.read(4096)
        if head.startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file that it points to. Run `git lfs pull` in its repository."
            )
        if not head:
            raise CheckpointError(f"{path} is empty. Copy or download it again.")
        if from_end:
            file.seek(-min(from_end, len(head)), os.SEEK_END)
            return file.read()
    return head


def require_stored_size(what: object, claimed: int, stored: int, compressed: bool = False) -> None:
    """Refuses a size from a header before anything of that size is allocated."""
    if claimed > (stored * MAX_COMPRESSION + (16 << 20) if compressed else stored):
        raise CheckpointError(
            f"{what} is truncated or damaged: it claims {claimed:,} bytes and holds {stored:,}. Copy or download it "
            "again."
        )


def parse_json(text: str | bytes, what: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise too_deep(what) from error


def too_deep(what: object) -> CheckpointError:
    return CheckpointError(f"{what} is nested more than {MAX_NESTING} levels deep, which no real model is.")


def safetensors_in(path: Path) -> dict[str, Tensor]:
    """The library checks the header. Its reader maps the whole file, which would double a conversion's memory."""
    head_of(path)
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, dtype = tuple(entry["shape"]), _SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
        load = functools.partial(_read_at, path, start + entry["data_offsets"][0], shape, dtype)
        tensors[name] = Tensor(name, shape, dtype, load)
    return tensors


def numpy_type(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8", "float4")):
        importlib.import_module("ml_dtypes")  # Teaches NumPy these names. It takes longer than inspecting a file.
    return np.dtype(name)


def _read_at(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.fromfile(path, numpy_type(dtype), count=int(np.prod(shape)), offset=offset).reshape(shape)
