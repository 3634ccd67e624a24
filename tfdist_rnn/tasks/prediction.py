"""The `predict` command after its flags. Each task reads its input before TensorFlow is imported."""

import dataclasses
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tfdist_rnn import runtime, storage
from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.checkpoint.store import Store, open_checkpoint
from tfdist_rnn.data.sources import expand
from tfdist_rnn.data.vocabulary import Vocabulary
from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.tasks.corpus import count_unknown, encode_file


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
    batch_size: int | None
    state: str | None


def predict(request: Request, reading: dict[str, Any], given: Collection[str]) -> None:
    """`reading` holds the flags that say how to read a table, and `given` names those on the command line."""
    check_outputs(request)
    checkpoint = open_requested(request)
    task = task_of(checkpoint, request, reading, given)
    if task == "text":
        write(request, (_predict_text(request, checkpoint) + "\n").encode(errors="replace"))
    elif task == "series":
        _forecast(request, request.data or "", checkpoint, {name: reading[name] for name in reading if name in given})
    else:
        _predict_arrays(request, request.data or "", checkpoint)


def task_of(checkpoint: Checkpoint, request: Request, reading: dict[str, Any], given: Collection[str]) -> str:
    """Refuses flags that do not suit the checkpoint's task."""
    task = checkpoint.metadata.get("task")
    flags_of = {
        "text": ["prompt", "length", "temperature", "top_k"],
        "series": ["state", *(name for name in reading if name != "encoding")],
        "arrays": [],
    }
    if task not in flags_of:
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} was not written by the train command, so it does not say how to read "
            "input. Restore it from Python with tfdist_rnn.CheckpointHandler."
        )
    for other, flags in flags_of.items():
        for flag in (flag for flag in flags if flag in given and other != task):
            raise InputError(f"--{flag} is for a model of {other}, and {checkpoint.path} is one of {task}.")
    if task != "text" and not request.data:
        wanted = "a table of the rows to forecast from" if task == "series" else "an .npz file with x"
        raise InputError(f"--data is required for this model: {wanted}.")
    return task


def check_outputs(request: Request) -> None:
    taken = {Path(path).expanduser().resolve(): "--data" for path in (expand(request.data) if request.data else [])}
    for flag, given in (("--output", request.output), ("--state", request.state)):
        if not given or not storage.is_local(given):
            continue
        path = Path(given).expanduser().resolve()
        if path in taken:
            raise InputError(f"{flag}={given} would overwrite {taken[path]}. Choose another file.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{flag}={given} must be a file in a directory that exists.")
        taken[path] = flag


def open_requested(request: Request) -> Checkpoint:
    path = Store(request.checkpoint).best() if request.best else request.checkpoint
    if path is None:
        raise CheckpointError(
            f"--best needs a model directory of a run with validation, and {request.checkpoint} is not one."
        )
    return open_checkpoint(path)


def write(request: Request, result: bytes) -> None:
    if request.output:
        storage.write_bytes(storage.normalise(request.output), result)
    else:
        sys.stdout.write(result.decode())
        sys.stdout.flush()


def _predict_text(request: Request, checkpoint: Checkpoint) -> str:
    vocabulary = Vocabulary(checkpoint.metadata["tokens"], checkpoint.metadata["vocabulary"])
    ids = None if request.data is None else encode_file(request.data, vocabulary, request.encoding)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks.language_model import LanguageModel
    from tfdist_rnn.tasks.text.task import perplexity

    model = LanguageModel.load(checkpoint, request.kernel)
    model.say_kernels()
    if ids is None:
        return model.generate(request.prompt or "", request.length, request.temperature, request.top_k, request.seed)
    loss, unknown = model.score(ids, request.batch_size or 1), count_unknown(ids)
    return json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": len(ids), "unknown_tokens": unknown})


def _forecast(request: Request, data: str, checkpoint: Checkpoint, changes: dict[str, Any]) -> None:
    from tfdist_rnn.tasks import series_data, series_prediction
    from tfdist_rnn.tasks.series.encoding import Encoding
    from tfdist_rnn.tasks.series_memory import Memory

    encoding = Encoding.from_json(checkpoint.metadata["encoding"])
    reading = dataclasses.replace(series_data.reading_from_json(checkpoint.metadata["reading"]), **changes)
    table = series_data.read_for_model(data, reading, encoding)
    state = request.state and storage.normalise(request.state)
    memory = Memory.read(state, checkpoint) if state and storage.exists(state) else None
    frame, first = series_prediction.continued(table, encoding, memory)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks.forecaster import Forecaster
    from tfdist_rnn.training import inspection

    model = Forecaster.load(checkpoint, request.kernel)
    inspection.check_kernels(model.step, device="", verbose=True)
    memory = series_prediction.advance(model, frame, first, memory)
    write(request, series_prediction.forecast_csv(table, frame, memory))
    if state:  # Last, so that a failure above leaves the rows to be read again.
        storage.replace_bytes(state, memory.to_bytes(checkpoint))


def _predict_arrays(request: Request, data: str, checkpoint: Checkpoint) -> None:
    from tfdist_rnn.tasks.array_data import Layout, read_for_model

    layout = Layout(**checkpoint.metadata["layout"])
    sequences = read_for_model(data, layout, labelled=False)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks import array_prediction
    from tfdist_rnn.tasks.arrays import task
    from tfdist_rnn.training.trainer import Trainer

    trainer = Trainer(task.load(checkpoint, request.kernel), verbose=False)
    outputs = array_prediction.predictions(trainer, layout, sequences, request.batch_size)
    if (request.output or "").lower().endswith(".npy"):
        write(request, array_prediction.as_npy(outputs))
    else:
        write(request, array_prediction.predictions_csv(outputs, layout, sequences))
