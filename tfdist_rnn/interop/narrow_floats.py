"""Floats of 8 bits or fewer are either rounded weights or quantized ones. Only the rest of the file can tell which."""

from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import has_narrow_floats


def mark_scaled(source: ModelFile) -> None:
    """No format says which scale is whose, so any scale in the file counts for all of them."""
    rnns = [*source.rnns, *source.second_copy]
    tensors = [*source.other_tensors, *(tensor for rnn in rnns for tensor in rnn.tensors)]
    narrow = list(filter(has_narrow_floats, tensors))
    if not narrow:
        return
    # An ONNX graph scales them in its nodes, under any name.
    if not (source.onnx or any("scale" in tensor.name.lower() for tensor in tensors)):
        source.assumptions.append(
            f"{narrow[0].name} holds {narrow[0].dtype}, and the file has no scales; assuming that such weights are "
            "only rounded. If they are quantized, use the model from before that."
        )
        return
    for tensor in narrow:
        tensor.scaled = True
    for rnn in rnns:
        if any(tensor.scaled for tensor in rnn.tensors):
            source.unreadable[rnn.path] = "it is quantized; use the model from before that"
            source.layers = [each for each in source.layers if each is not rnn]
            source.second_copy = [each for each in source.second_copy if each is not rnn]
