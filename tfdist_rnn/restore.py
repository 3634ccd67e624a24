"""Opens any LSTM or GRU checkpoint on a CPU: lists what it holds, runs it, repairs it or converts it.

It reads TensorFlow checkpoints, SavedModels and frozen graphs, Keras files, PyTorch state dicts, and our own
checkpoints. The source is never changed, and no code from it is run.
"""

import dataclasses
import math
import sys
from collections.abc import Sequence

from tfdist_rnn.cli.command import Command
from tfdist_rnn.errors import InputError
from tfdist_rnn.interop import job
from tfdist_rnn.interop.source import ACTIVATIONS, Hints

_command = Command("restore", __doc__)

_command.section("Source")
_command.text("checkpoint", None, "A file, a directory, a prefix, or any one file of a checkpoint.")
_command.text("rnn", None, "Use only recurrent layers, as a chain: all, or NAME,NAME in the order wanted.")
_command.switch("json", False, "Print the result as JSON.")

_command.section("Running")
_command.text("inputs", None, "An .npy file, or an .npz file with an array for each input.")
_command.text("predictions", None, "The .npy file to write; .npz for a model with several outputs.")
_command.choice("kernel", "auto", ["auto", "cudnn", "fused", "reference"], "auto is cudnn on a GPU and fused on a CPU.")
_command.text("signature", None, "A SavedModel's signature; by default, serving_default.")
_command.text(
    "graph_outputs", None, "NAME,NAME: the nodes to compute in a graph without signatures; by default, its last."
)

_command.section("Converting")
_command.choice("to", None, list(job.WRITERS), "The format to write. saved_model and frozen_graph repair a graph.")
_command.text("output", None, "The file, directory or prefix to write.")
_command.switch("with_state", False, "With --to=keras: the model takes the state and gives it back.")
_command.switch("overwrite", False, "Replace an existing --output or --predictions.")

_command.section("What a file may not record (where it does, the file is believed)")
_command.choice("cell", None, ["lstm", "gru"], "The cell of an opaque cuDNN buffer.")
_command.integer("units", None, "Its units.")
_command.integer("input_size", None, "Its input width.")
_command.integer("num_layers", None, "Its depth, if more than 1.")
_command.switch("bidirectional", None, "Whether it runs both ways.")
_command.number("forget_bias", None, "What a TensorFlow 1 LSTMCell adds to its forget gate; 1 if not given.", -math.inf)
_command.choice("recurrent_activation", None, ACTIVATIONS, "Of the gates, in a file of weights alone.")
_command.choice("activation", None, ACTIVATIONS, "Of the candidate and the output, in such a file.")
_command.switch(
    "reset_after", None, "Whether a GRU without biases resets after its recurrent product, as cuDNN's does."
)


def _restore(_: list[str]) -> None:
    flags = _command.flags
    if not flags.checkpoint:
        raise InputError("--checkpoint is required: the file, directory or prefix to open.")
    for pair in (("inputs", "predictions"), ("to", "output")):
        for given, missing in (pair, pair[::-1]):
            if flags[given].value and not flags[missing].value:
                raise InputError(f"--{given} needs --{missing}.")
    if flags.with_state and flags.to != "keras":
        raise InputError("--with_state is for --to=keras. SavedModel, TFLite and ONNX exports always have the state.")
    hints = Hints(**_command.values(field.name for field in dataclasses.fields(Hints)))
    job.restore(job.Request(**_command.values(job.Request._fields)), hints)


def main(argv: Sequence[str] | None = None) -> int:
    return _command.run(_restore, argv)


if __name__ == "__main__":
    sys.exit(main())
