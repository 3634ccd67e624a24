"""The `predict` command after its flags."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from tfdist_rnn import runtime, storage
from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.checkpoint.store import Store, open_checkpoint
from tfdist_rnn.data.vocabulary import UNKNOWN_ID, Vocabulary
from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.tasks.corpus import encode_file


class Request(NamedTuple):
    """The flags of the same names document the fields."""

    checkpoint: str
    best: bool
    kernel: str
    output: str | None
    prompt: str | None
    length: int
    temperature: float
    top_k: int
    seed: int
    data: str | None
    encoding: str | None
    batch_size: int


def predict(request: Request) -> None:
    _check_output(request)
    checkpoint = _open(request)
    if checkpoint.metadata.get("task") != "text":
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} was not written by the train command, so it does not say how to read "
            "input. Restore it from Python with tfdist_rnn.CheckpointHandler."
        )
    result = _predict_text(request, checkpoint) + "\n"
    if request.output:
        storage.write_bytes(storage.normalise(request.output), result.encode(errors="replace"))
    else:
        sys.stdout.write(result)


def _check_output(request: Request) -> None:
    if not request.output or not storage.is_local(request.output):
        return
    output = Path(request.output).expanduser().resolve()
    if request.data and output == Path(request.data).expanduser().resolve():
        raise InputError(f"--output={request.output} would overwrite --data. Choose another file.")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"--output={request.output} must be a file in a directory that exists.")


def _open(request: Request) -> Checkpoint:
    path = Store(request.checkpoint).best() if request.best else request.checkpoint
    if path is None:
        raise CheckpointError(
            f"--best needs a model directory of a run with validation, and {request.checkpoint} is not one."
        )
    return open_checkpoint(path)


def _predict_text(request: Request, checkpoint: Checkpoint) -> str:
    vocabulary = Vocabulary(checkpoint.metadata["tokens"], checkpoint.metadata["vocabulary"])
    ids = None if request.data is None else encode_file(request.data, vocabulary, request.encoding)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks.language_model import LanguageModel
    from tfdist_rnn.tasks.text import perplexity

    model = LanguageModel.load(checkpoint, request.kernel)
    model.say_kernels()
    if ids is None:
        return model.generate(request.prompt or "", request.length, request.temperature, request.top_k, request.seed)
    loss = model.score(ids, request.batch_size)
    unknown = int((ids == UNKNOWN_ID).sum())
    return json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": len(ids), "unknown_tokens": unknown})
