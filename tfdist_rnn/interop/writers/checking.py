"""How a conversion checks itself, and what it reports."""

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfdist_rnn.errors import CheckpointError, Error
from tfdist_rnn.interop import running
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.models import assembly
from tfdist_rnn.interop.source import ModelFile, Witness
from tfdist_rnn.interop.stored import Rnn, is_quantized
from tfdist_rnn.log import logger

NOT_WHOLE = "not the whole model:"  # How the note begins that says what an export leaves out.
_TOLERANCE = 1e-3  # Relative. Rounding stays a hundred times below it, and a misplaced gate goes far above.


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how it was checked.

    Attributes:
        output: The file, directory or prefix that was written. A remote one is a string.
        notes: What a user of the export needs to know, such as the names and shapes of its inputs and state. One
            that begins with "not the whole model:" says what it leaves out.
        largest_difference: Between the export's outputs and the source's, on sample inputs. None if not compared.
        check: Where it was run and against what, or why it was not.
    """

    output: Path | str
    notes: list[str]
    largest_difference: float | None
    check: str


def difference(pairs: Iterable[tuple[Mapping[str, ArrayLike], Mapping[str, ArrayLike]]]) -> float:
    """The largest between each pair of found and expected outputs. One beyond rounding fails the conversion."""
    largest = 0.0
    for found, expected in pairs:
        for name, right in expected.items():
            gap, acceptable = gap_between(found[name], right)
            if not acceptable:
                raise Error(
                    f"The conversion failed its own check: {name} differs by {gap:.3g}. Nothing was written. Unless "
                    "the weights hold NaN, this is a fault in tfdist_rnn; please report it."
                )
            largest = max(largest, gap)
    return largest


def gap_between(found: ArrayLike, expected: ArrayLike) -> tuple[float, bool]:
    """The largest difference, and whether rounding explains it."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    gap = float(np.abs(found - expected).max(initial=0)) if found.shape == expected.shape else np.inf
    return gap, bool(gap <= _TOLERANCE * np.abs(expected).max(initial=1))


def model_to_export(source: ModelFile) -> assembly.Loaded:
    """The whole model where the file describes one, and otherwise its recurrent layers."""
    if source.live:
        loaded = source.live()
    elif source.describes_layers:
        loaded = assembly.whole_model(source)
    else:
        loaded = assembly.chain(stored_layers(source))
    assembly.use_kernel(loaded.model, "reference")
    for layer in running.stock_cudnn_layers(loaded.model):
        layer.use_cudnn = False
    return loaded


def sample_of(model: keras.Model, witness: Witness | None) -> running.Arrays:
    specs = running.input_specs(model)
    if witness is None:
        return running.sample_inputs(specs, model)
    pairs = zip(specs.items(), witness.inputs, strict=True)
    return {name: each.astype(spec.dtype.as_numpy_dtype) for (name, spec), each in pairs}


def as_witnessed(outputs: running.Arrays, witness: Witness | None) -> running.Arrays:
    """The model's outputs for `sample_of`, with the graph's own numbers wherever it has them. State comes last."""
    pairs = zip(outputs.items(), witness.outputs if witness else (), strict=False)
    return outputs | {name: np.where(np.isnan(theirs), ours, theirs) for (name, ours), theirs in pairs}


def stored_layers(source: ModelFile) -> list[Rnn]:
    rnns = source.select()
    source.log_assumptions()
    return rnns


def cudnn_layers(source: ModelFile, library: str, projection: bool) -> list[Rnn]:
    """The recurrent layers as a library with cuDNN's layers alone computes them: forward, with directions joined."""
    rnns = stored_layers(source)
    for rnn in rnns:
        obstacle = rnn.spec.cudnn_obstacle or ("proj_size" if rnn.spec.cell.proj_size and not projection else None)
        if obstacle:
            raise CheckpointError(
                f"The layer {rnn.name} has {obstacle}, which {library} cannot compute. "
                f"{argument('to', 'keras')}, saved_model, tflite and onnx can."
            )
        if rnn.spec.go_backwards or rnn.spec.merge_mode != "concat":
            logger.warning("%s is %s. Weights cannot say so: reverse or merge around the layer.", rnn.name, rnn.spec)
    return [plain(rnn) for rnn in rnns]


def require_unquantized(source: ModelFile, library: str) -> None:
    for tensor in filter(is_quantized, source.other_weights):
        raise CheckpointError(
            f"{tensor.name} is quantized, and {library} would not apply its scales. Use the model from before that, "
            f"or {argument('rnn', 'all')} for the recurrent layers alone."
        )


def plain(rnn: Rnn) -> Rnn:
    """The layer without a reversal before it or a merge after it."""
    layer = rnn.with_spec(go_backwards=False, merge_mode="concat")
    if rnn.observed and rnn.spec.go_backwards:
        layer.observed = rnn.observed._replace(x=rnn.observed.x[:, ::-1].copy())
    return layer


def sample_for(rnn: Rnn) -> np.ndarray:
    if rnn.observed:
        return np.ascontiguousarray(rnn.observed.x)
    return np.random.default_rng(0).normal(size=(2, 5, rnn.spec.input_size)).astype(np.float32)


def expected_of(rnn: Rnn) -> running.Arrays:
    """Its output for `sample_for(rnn)`: its graph's, as far as there is one."""
    witness = Witness([], [rnn.observed.y]) if rnn.observed and rnn.spec.merge_mode == "concat" else None
    return as_witnessed(run_layer(rnn, sample_for(rnn)), witness)


def run_layer(rnn: Rnn, x: np.ndarray) -> running.Arrays:
    model = assembly.chain([rnn]).model
    assembly.use_kernel(model, "reference")
    result = running.run_model(model, {"inputs": x.astype(model.inputs[0].dtype)})
    del model
    release_memory()
    return result


def release_memory() -> None:
    """Keras models are full of cycles, so their weights stay until a collection."""
    gc.collect()
