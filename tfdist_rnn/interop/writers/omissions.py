"""What an export leaves out of the model, in words for its result."""

from collections.abc import Sequence

from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import Tensor, is_quantized
from tfdist_rnn.interop.writers.checking import NOT_WHOLE

_BUILD_IT = (
    "To export all of it, build the model in Python, call it once, and pass tfdist_rnn.load_model(path, model) to "
    "tfdist_rnn.export"
)


def of_chain(source: ModelFile) -> list[str]:
    """For an export of the recurrent layers alone, unless the file shows nothing more."""
    whole = source.part_of or source
    names = _left_out(source, whole.other_weights)
    if not (names or whole.config or whole.graph or whole.onnx):
        return []
    advice = _BUILD_IT
    if whole.describes_layers:
        advice = f"To export all of it, leave out {argument('rnn')}"
    elif whole.graph:
        advice = f"{argument('to', 'saved_model')} without {argument('rnn')} keeps the whole graph. {_BUILD_IT}"
    without = _listed(names) or "whatever else it computes"
    return [f"{NOT_WHOLE} only recurrent layers, as a chain that gives every step, without {without}. {advice}."]


def of_weights(source: ModelFile, holds_models: bool) -> list[str]:
    """For an export of weights. `holds_models`: its format could have held the rest."""
    whole = source.part_of or source
    if names := _left_out(source, whole.other_weights if source.part_of else []):
        advice = f"To export all its weights, leave out {argument('rnn')}"
        if any(map(is_quantized, whole.other_weights)):
            advice = "Some are quantized. To convert all its weights, use the model from before that"
        return [f"{NOT_WHOLE} without {_listed(names)}. {advice}."]
    if holds_models and (whole.describes_layers or whole.graph or whole.onnx):
        return [f"{NOT_WHOLE} its weights, without what connects them. tfdist_rnn.load_model(path, model) loads them."]
    return []


def of_unused(names: Sequence[str]) -> list[str]:
    return [f"{NOT_WHOLE} its description has no place for {_listed(names)}."] if names else []


def _left_out(source: ModelFile, tensors: Sequence[Tensor]) -> list[str]:
    whole = source.part_of or source
    layers = [rnn.name for rnn in whole.rnns if rnn not in source.rnns]
    return [*layers, *whole.unreadable, *(tensor.name for tensor in tensors)]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
