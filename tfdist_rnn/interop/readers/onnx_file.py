"""An ONNX file: its graph, and the constants in it or in files of its own folder. Nothing here runs the graph."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.readers.files import head_of, numpy_type, require_stored_size
from tfdist_rnn.interop.stored import Tensor

MAX_BYTES = (1 << 31) - 1  # Of one protocol buffer.
_MOST_COPIES = 32  # Of the file's numbers, made on the way to its recurrent weights. PyTorch's graphs make 3.
# Before its version 1.19, the onnx package calls all of these float32.
_SHORT_FLOATS = {
    "BFLOAT16": "bfloat16",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT4E2M1": "float4_e2m1fn",
}


class OnnxFile:
    """`fetch` is called with each file of external data, before it is looked for."""

    def __init__(self, path: Path, fetch: Callable[[Path], None]) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"{path} is larger than 2 GiB, which an ONNX file cannot be.")
        self.path, self.model = path, onnx.ModelProto.FromString(path.read_bytes())
        graph = self.model.graph
        if not graph.node or not self.model.opset_import:
            raise ValueError("it has no ONNX graph, or no version of the operators")
        names = {_place_of(each).get("location", "") for each in tensors_in(self.model) if _is_external(each)}
        self.data_files = {name: self._confined(name, fetch) for name in sorted(names)}
        self.nodes = list(graph.node)
        self.place = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.stored = {each.name: self._tensor(each.name, each) for each in graph.initializer}
        for node in self.nodes:
            if (
                is_op(node, "Constant")
                and node.output
                and isinstance(value := attributes(node).get("value"), onnx.TensorProto)
            ):
                self.stored[node.output[0]] = self._tensor(node.output[0], value)
        held = path.stat().st_size + sum(each.stat().st_size for each in set(self.data_files.values()))
        require_stored_size(path, sum(each.size for each in self.stored.values()), held, compressed=True)
        self._numbers_left = _MOST_COPIES * held
        self._computed: dict[str, np.ndarray] = {}

    def _confined(self, name: str, fetch: Callable[[Path], None]) -> Path:
        folder, relative = self.path.parent, PurePosixPath(name)
        if relative.parts and not relative.is_absolute() and ".." not in relative.parts:
            fetch(file := folder.joinpath(*relative.parts))
            if file.resolve().is_relative_to(folder.resolve()):
                head_of(file)
                return file
        raise CheckpointError(
            f"{self.path} is refused: it keeps weights in {name!r}, which leads out of its folder. If you trust it, "
            "copy the files, and not links to them, into one folder."
        )

    def _tensor(self, name: str, stored: onnx.TensorProto) -> Tensor:
        shape, dtype = tuple(stored.dims), _type_name(stored.data_type)
        if min(shape, default=0) < 0 or len(shape) > 32:
            raise ValueError(f"{name} has an impossible shape")
        if _is_external(stored):
            file, offset, length = self.extent(stored)
            kind, size = numpy_type(dtype), math.prod(shape)
            require_stored_size(f"{name} in {file}", size * kind.itemsize, length)
            return Tensor(name, shape, dtype, lambda: np.fromfile(file, kind, size, offset=offset).reshape(shape))
        return Tensor(name, shape, dtype, functools.partial(_array_of, stored))

    def extent(self, stored: onnx.TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of an external tensor."""
        place = _place_of(stored)
        file, offset = self.data_files[place.get("location", "")], int(place.get("offset", 0))
        length = int(place.get("length", file.stat().st_size - offset))
        if min(offset, length) < 0:
            raise ValueError(f"{stored.name} has a negative offset or length")
        require_stored_size(file, offset + length, file.stat().st_size)
        return file, offset, length

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self.nodes[self.place[name]] if name in self.place else None

    def makers(self, names: Iterable[str]) -> list[onnx.NodeProto] | None:
        """The nodes that make these values from constants, in order. None if they do more than rearrange them."""
        pending, needed = list(names), set[int]()
        while pending:
            name = pending.pop()
            if name and name not in self.stored and self.place.get(name) not in needed:
                node = self.producer(name)
                if node is None or not is_op(node, *_REARRANGING):
                    return None
                needed.add(self.place[name])
                pending += node.input
        return [self.nodes[index] for index in sorted(needed)]

    def constant(self, name: str) -> Tensor | None:
        """An exporter may leave it to the graph to slice and join its own weights into a node's."""
        makers = self.makers([name])
        if name in self.stored or not name or makers is None:
            return self.stored.get(name)
        for node in makers:
            if node.output[0] not in self._computed:
                given = [self._value(each) for each in node.input]
                if node.op_type in ("Concat", "Cast", "Reshape"):
                    self._numbers_left -= sum(each.size for each in given if each is not None)
                if self._numbers_left < 0:
                    raise CheckpointError(f"{self.path} computes weights that are far larger than the file.")
                self._computed[node.output[0]] = _REARRANGING[node.op_type](given, attributes(node))
        array = self._computed[name]
        return Tensor(name, array.shape, array.dtype.name, lambda: array)

    def _value(self, name: str) -> np.ndarray | None:
        if name in self.stored and name not in self._computed:
            self._numbers_left -= self.stored[name].size
            self._computed[name] = self.stored[name].load()
        return self._computed[name] if name else None


def is_op(node: onnx.NodeProto, *types: str) -> bool:
    return node.op_type in types and node.domain in ("", "ai.onnx")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def graphs_in(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in (*each.graphs, each.g) if graph.node]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These, and those in their loops and branches."""
    for node in nodes:
        yield node
        for graph in graphs_in(node):
            yield from nested_nodes(graph.node)


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Wherever they are: any of them may name a file."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(each)


def _type_name(data_type: int) -> str:
    usual = onnx.helper.tensor_dtype_to_np_dtype(data_type).name
    return _SHORT_FLOATS.get(onnx.TensorProto.DataType.Name(data_type), usual)


def _array_of(tensor: onnx.TensorProto) -> np.ndarray:
    if tensor.data_type == onnx.TensorProto.BFLOAT16 and tensor.raw_data:  # onnx 1.17 leaves these bytes unread.
        return np.frombuffer(tensor.raw_data, numpy_type("bfloat16")).reshape(tuple(tensor.dims))
    array = onnx.numpy_helper.to_array(tensor)
    # onnx 1.17 and 1.18 give the bits of a short type as integers, in a named field.
    return array.view(numpy_type(_type_name(tensor.data_type))) if array.dtype.names else array


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def _place_of(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _argument(given: Sequence[Any], options: dict[str, Any], index: int, name: str) -> list[int] | None:
    """Older operators have as an attribute what newer ones take as an input."""
    value = given[index] if index < len(given) else options.get(name)
    return None if value is None else [int(each) for each in np.ravel(value)]


def _sliced(given: Sequence[Any], options: dict[str, Any]) -> np.ndarray:
    starts, ends, axes, steps = (
        _argument(given, options, index, name) for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    cuts, count = [slice(None)] * given[0].ndim, len(starts or ())
    for axis, *cut in zip(axes or range(count), starts or (), ends or (), steps or [1] * count, strict=True):
        cuts[axis] = slice(*cut)
    return given[0][tuple(cuts)]


def _reshaped(given: Sequence[Any], _: dict[str, Any]) -> np.ndarray:
    return given[0].reshape([size or given[0].shape[axis] for axis, size in enumerate(given[1])])


def _axes(given: Sequence[Any], options: dict[str, Any]) -> Any:
    axes = _argument(given, options, 1, "axes")
    return axes and tuple(axes)


_REARRANGING: dict[str, Callable[[Sequence[Any], dict[str, Any]], np.ndarray]] = {
    "Identity": lambda given, _: given[0],
    "Cast": lambda given, options: given[0].astype(numpy_type(_type_name(options["to"]))),
    "Concat": lambda given, options: np.concatenate(given, options["axis"]),
    "Constant": lambda _, options: np.asarray(next(iter(options.values()))),
    "Reshape": _reshaped,
    "Slice": _sliced,
    "Squeeze": lambda given, options: np.squeeze(given[0], _axes(given, options)),
    "Transpose": lambda given, options: given[0].transpose(options.get("perm")),
    "Unsqueeze": lambda given, options: np.expand_dims(given[0], _axes(given, options)),
}
