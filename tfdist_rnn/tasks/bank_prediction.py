"""The `predict` command for a bank: each series or file goes to its own models, and several models give a mean."""

import collections
import dataclasses
import io
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfdist_rnn import runtime, storage
from tfdist_rnn.bank.terms import DIVERGED
from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.data.vocabulary import Vocabulary
from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks import prediction
from tfdist_rnn.tasks.bank_manifest import Entry, Manifest, read_manifest
from tfdist_rnn.tasks.bank_members import file_stem
from tfdist_rnn.tasks.corpus import count_unknown, encode_file
from tfdist_rnn.tasks.csv_output import as_csv
from tfdist_rnn.tasks.prediction import Request
from tfdist_rnn.tasks.series.table.cells import listed


class _Model(NamedTuple):
    entry: Entry
    checkpoint: Checkpoint


def predict(request: Request, reading: dict[str, Any], given: Collection[str]) -> None:
    """The arguments are those of `prediction.predict`."""
    prediction.check_outputs(request._replace(state=None))
    manifest = read_manifest(request.checkpoint)
    entries = _usable(manifest, request)
    first = _open(manifest, entries[0], request)
    task = prediction.task_of(first.checkpoint, request, reading, given)
    if task == "series":
        changes = {name: reading[name] for name in reading if name in given}
        _forecast(request, manifest, entries, first, changes)
        return
    models = [first, *(_open(manifest, entry, request) for entry in entries[1:])]
    logger.info("Using %d model(s): %s", len(models), listed([entry.name for entry in entries], 5))
    if len(models) == 1:
        prediction.predict(request._replace(checkpoint=first.checkpoint.path, best=False), reading, given)
    elif task == "text":
        prediction.write(request, (_predict_text(request, models) + "\n").encode(errors="replace"))
    else:
        prediction.write(request, _predict_arrays(request, models))


def _usable(manifest: Manifest, request: Request) -> list[Entry]:
    entries = manifest.members
    if manifest.one_model_per == "file":
        entries = [each for each in entries if request.data and each.source == file_stem(request.data)]
        if not entries:
            names = listed([each.directory for each in manifest.members], 5)
            raise InputError(
                f"{manifest.model_dir} has a model for each file, and none is named as --data is. Choose one with "
                f"--checkpoint={storage.join(manifest.model_dir, 'members', 'NAME')}, of {names}."
            )
    usable = [each for each in entries if each.status != DIVERGED and Store(manifest.path_of(each)).paths()]
    if not usable:
        raise CheckpointError(f"No such model in {manifest.model_dir} has a checkpoint and has not diverged.")
    if left_out := [each.name for each in entries if each not in usable]:
        logger.warning("These models diverged or have no checkpoint yet, and are left out: %s.", listed(left_out, 5))
    return usable


def _open(manifest: Manifest, entry: Entry, request: Request) -> _Model:
    return _Model(entry, prediction.open_requested(request._replace(checkpoint=manifest.path_of(entry))))


def _spread(values: Any) -> Any:
    """The standard deviation over the models, of which there are at least two."""
    return np.std(values, axis=0, ddof=1)


def _predict_text(request: Request, models: list[_Model]) -> str:
    """The ensemble's distribution over the next token is the mean of its members'."""
    metadata = models[0].checkpoint.metadata
    vocabulary = Vocabulary(metadata["tokens"], metadata["vocabulary"])
    ids = None if request.data is None else encode_file(request.data, vocabulary, request.encoding)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks.language_model import LanguageModel
    from tfdist_rnn.tasks.text.task import perplexity

    members = [LanguageModel.load(model.checkpoint, request.kernel) for model in models]
    ensemble = LanguageModel.mean_of(members)
    if ids is None:
        return ensemble.generate(request.prompt or "", request.length, request.temperature, request.top_k, request.seed)
    loss, *losses = (each.score(ids, request.batch_size or 1) for each in (ensemble, *members))
    return json.dumps(
        {"loss": loss, "perplexity": perplexity(loss), "tokens": len(ids), "unknown_tokens": count_unknown(ids)}
        | {"member_loss_mean": np.mean(losses), "member_loss_std": _spread(losses)}
        | {"members": {model.entry.name: each for model, each in zip(models, losses, strict=True)}}
    )


def _predict_arrays(request: Request, models: list[_Model]) -> bytes:
    from tfdist_rnn.tasks.array_data import Layout, read_for_model

    layout = Layout(**models[0].checkpoint.metadata["layout"])
    sequences = read_for_model(request.data or "", layout, labelled=False)
    runtime.import_tensorflow()
    from tfdist_rnn.checkpoint import variables
    from tfdist_rnn.tasks import array_prediction
    from tfdist_rnn.tasks.arrays import task
    from tfdist_rnn.training.trainer import Trainer

    trainer, outputs = Trainer(task.load(models[0].checkpoint, request.kernel), verbose=False), []
    for _, checkpoint in models:
        variables.load_weights(trainer.model, checkpoint.weights, checkpoint.path)
        outputs.append(array_prediction.predictions(trainer, layout, sequences, request.batch_size))
    mean, spread, output = np.mean(outputs, axis=0), _spread(outputs), (request.output or "").lower()
    if output.endswith(".npy"):
        logger.info("That is the mean. For the spread too, name an .npz or a .csv file.")
        return array_prediction.as_npy(mean)
    if output.endswith(".npz"):
        buffer = io.BytesIO()
        np.savez(buffer, mean=mean, std=spread)
        return buffer.getvalue()
    return array_prediction.predictions_csv(mean, layout, sequences, spread)


def _forecast(
    request: Request, manifest: Manifest, entries: list[Entry], first: _Model, changes: dict[str, Any]
) -> None:
    from tfdist_rnn.tasks import series_data, series_prediction
    from tfdist_rnn.tasks.series.encoding import Encoding
    from tfdist_rnn.tasks.series_memory import Memory

    tables: dict[str, dict[Any, Any]] = {}

    def tables_for(checkpoint: Checkpoint) -> dict[Any, Any]:
        """By series, or whole. Models that use the same columns share one reading."""
        metadata = checkpoint.metadata
        key = json.dumps([metadata["reading"], metadata["encoding"]["clock"]])
        if key not in tables:
            options = dataclasses.replace(series_data.reading_from_json(metadata["reading"]), **changes)
            table = series_data.read_for_model(request.data or "", options, Encoding.from_json(metadata["encoding"]))
            by_series = manifest.one_model_per == "series"
            tables[key] = (
                {tuple(own.ids[0]): own for own in series_data.each_series(table)} if by_series else {None: table}
            )
        return tables[key]

    routes = _routes(manifest, entries, list(tables_for(first.checkpoint)))
    states = _state_directory(request)
    runtime.import_tensorflow()
    from tfdist_rnn.tasks.forecaster import Forecasters

    forecasters, memories, rows = Forecasters(request.kernel), {}, []
    with_spread = max(map(len, routes.values())) > 1
    for route, chosen in routes.items():
        forecasts = []
        for entry in chosen:
            checkpoint = _open(manifest, entry, request).checkpoint
            table, state = tables_for(checkpoint)[route], states and storage.join(states, f"{entry.directory}.state")
            memory = Memory.read(state, checkpoint) if state and storage.exists(state) else None
            frame, start = series_prediction.continued(
                table, Encoding.from_json(checkpoint.metadata["encoding"]), memory
            )
            memory = series_prediction.advance(forecasters.load(checkpoint), frame, start, memory)
            header, labels, values = series_prediction.forecast_rows(table, frame, memory)
            forecasts.append(values)
            if state:
                memories[state] = memory.to_bytes(checkpoint)
        rows += _combined(labels, forecasts, with_spread)
    prediction.write(
        request, as_csv([*header, *(f"{name}_std" for name in frame.encoding.targets if with_spread)], rows)
    )
    for path, content in memories.items():  # Last, so that a failure above leaves the rows to be read again.
        storage.replace_bytes(path, content)


def _routes(manifest: Manifest, entries: list[Entry], present: Sequence[Any]) -> dict[Any, list[Entry]]:
    """The models of each series that is `present`, or of the whole table."""
    if manifest.one_model_per != "series":
        return {None: entries}
    by_series = collections.defaultdict(list)
    for entry in entries:
        by_series[tuple(entry.source)].append(entry)
    unknown = listed([" ".join(ids) for ids in present if ids not in by_series], 5)
    routes = {ids: by_series[ids] for ids in present if ids in by_series}
    if not routes:
        raise InputError(f"{manifest.model_dir} has no model for any of these series: {unknown}.")
    if len(routes) < len(present):
        logger.warning("These series have no model, and get no forecast: %s.", unknown)
    return routes


def _state_directory(request: Request) -> str | None:
    if not request.state:
        return None
    directory = storage.normalise(request.state)
    try:
        storage.make_directory(directory)
    except FileExistsError as error:
        raise InputError(f"For several models, --state is a directory, and {directory} is a file.") from error
    return directory


def _combined(labels: list[list[Any]], forecasts: list[np.ndarray], with_spread: bool) -> list[list[Any]]:
    if len({each.shape for each in forecasts}) > 1:
        raise InputError("The saved states know different series. Choose another --state, and give the whole history.")
    mean = np.mean(forecasts, axis=0)
    spread = _spread(forecasts) if len(forecasts) > 1 else np.full((len(mean), mean.shape[1] * with_spread), None)
    return [[*label, *own, *more] for label, own, more in zip(labels, mean.tolist(), spread.tolist(), strict=True)]
