"""Trains on text, a table of time series, or padded sequences. The number of replicas changes only the speed.

Running the same command again resumes. With no --data, it trains for about a minute on Python's help text.
"""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Sequence

from tfdist_rnn import storage
from tfdist_rnn.cli import bank_flags, table_flags
from tfdist_rnn.cli.command import Command
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.cluster.launcher.job import DEFAULT_MAX_RESTARTS, TRAINER, Job, local_cluster
from tfdist_rnn.cluster.launcher.start import launch
from tfdist_rnn.cluster.membership import CLUSTER_STRATEGIES, STRATEGIES, Deadlines, find_membership
from tfdist_rnn.errors import InputError
from tfdist_rnn.tasks import reading
from tfdist_rnn.tasks.series.table.options import TableOptions
from tfdist_rnn.tasks.settings import Settings

_command = Command("train", __doc__)

_command.section("Run")
_command.choice("strategy", "auto", STRATEGIES, "auto follows TF_CONFIG or Slurm, and otherwise uses every GPU.")
_command.integer("replicas", None, "In each process. By default one per GPU; without a GPU, 2 under mirrored.")
_command.text("model_dir", None, "For checkpoints and metrics.jsonl. By default runs/NAME, after the data file.")
_command.integer("steps", None, "Train until every stream has advanced this many windows.", minimum=0)
_command.integer("epochs", None, "Train until this many passes are done. With neither limit, about 10.", minimum=0)
_command.integer("seed", 0, "Determines the initial weights, the dropout, the shuffling and the sample.", minimum=0)

_command.section("Cluster (without TF_CONFIG, multi_worker and parameter_server start one on this host)")
_command.integer("workers", 2, "Workers of that local cluster.")
_command.integer("parameter_servers", 1, "Parameter servers of that local cluster.")
_command.integer("lanes", None, "parameter_server: groups of streams that advance apart. By default one per worker.")
_command.integer(
    "partition_bytes", 2**20, "parameter_server: the smallest part of a kernel; 0 keeps all whole.", minimum=0
)
_command.number(
    "startup_timeout", None, f"Seconds for every task to come up. By default {Deadlines.startup:g}.", minimum=1
)
_command.number("peer_timeout", None, f"Seconds until a silent task is lost. By default {Deadlines.peer:g}.", minimum=1)

_command.section("Data")
_command.texts("data", "Text (files, a directory or a pattern), a CSV, TSV or Parquet table, or an .npz file.")
_command.choice("task", "auto", ["auto", "text", "series", "arrays"], "auto goes by the file and the other flags.")
_command.switch("describe", False, "Print how the data was read, as JSON, and exit.")
_command.text("valid_data", None, "Validation data. By default, a part of --data.")
_command.text("test_data", None, "Data to score once, at the end.")
_command.number(
    "valid_fraction", None, "The share of --data to validate on: 0.05 of a text, otherwise 0.1; 0 for none.", below=1
)
_command.number("test_fraction", None, "The share to test on: 0.2 of a table, and none of arrays.", below=1)
_command.text("encoding", None, "The files' encoding. UTF-8, UTF-16, UTF-32 and Latin-1 are detected.")
_command.integer("batch_size", None, "The number of streams in the whole job: 50 for text, otherwise up to 32.")
_command.integer("eval_batch_size", None, "Streams for validation and test. By default, up to --batch_size.")
_command.integer(
    "window", None, "Time steps per training step: 50 for text, up to 48 for a table, and whole sequences for arrays."
)
_command.switch("carry_state", True, "Carry the state from each window to the next.")

_command.section("Text")
_command.choice("tokens", "char", ["char", "word"], "Words are split at white space, with <eos> for a line end.")
_command.integer("max_vocabulary", 50_000, "Rarer tokens than these count as unknown.", minimum=2)
_command.integer("sample_length", 300, "Tokens to generate for the closing summary.", minimum=0)

_command.section("Tables (lists are separated by commas)")
_command.text("target", None, "The columns to forecast.")
_command.integer("horizon", 1, "How many steps ahead to forecast.", maximum=10_000)
_command.text("time_column", None, "It is detected. May be a list, such as year,month,day,hour; or none.")
_command.text("id_columns", None, "The columns that tell the series of a long table apart.")
_command.text("categorical_columns", None, "Columns of numbers that stand for categories.")
_command.text("ignore_columns", None, "Columns that are not inputs.")
_command.integer("season", None, "Steps in a season. By default a day, a week or a year; 0 for none.", minimum=0)
table_flags.define_reading(_command)

_command.section("Arrays")
_command.text("mask_value", None, "A step is padding where all of x has this value, which may be nan.")
_command.choice("y_per", None, ["sequence", "step"], "By default, step if y's second axis is as long as x's.")
_command.choice("y_kind", None, ["classes", "values"], "By default, values if y is floats and not one-hot.")
_command.switch("bidirectional", False, "Each layer also reads the sequence backward. No state is carried.")

_command.section("Model")
_command.choice("cell", "lstm", ["lstm", "gru"], "The recurrent cell.")
_command.integer("units", 128, "The width of the embedding and of each layer.")
_command.integer("num_layers", 2, "Recurrent layers.")
_command.number("dropout", 0.0, "Dropout before each layer and after the last.", below=1)
_command.number("init_scale", None, "Draw every weight and bias uniformly from within this distance of 0.")
_command.text("init_from", None, "Start from the weights of any checkpoint that `restore` opens. A resume ignores it.")
_command.choice("kernel", "auto", ["auto", "cudnn", "fused", "reference"], "auto is cudnn on a GPU and fused on a CPU.")
_command.choice(
    "precision",
    "float32",
    ["float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16"],
    "Weights stay in float32, so float16 and bfloat16 mean the mixed forms.",
)

_command.section("Optimizer")
_command.choice("optimizer", "adam", ["adam", "sgd", "rmsprop"], "With Keras's defaults.")
_command.text(
    "learning_rate", "0.002", "The rate, before any warm-up or decay. A list, with commas, trains a model for each."
)
_command.number("clip_norm", 5.0, "The limit on the gradient's global norm; 0 for none.")
_command.integer("accumulate_steps", 1, "Update the weights with the mean gradient of this many steps.")
_command.choice("schedule", "constant", ["constant", "cosine", "step"], "How the rate decays.")
_command.integer("warmup_steps", 0, "Steps over which the rate rises from 0.", minimum=0)
_command.integer("decay_after", 0, "Epochs before the decay starts; at least 1 for step.", minimum=0)
_command.integer(
    "decay_steps", None, "cosine: steps to reach 0 (the rest of the run). step: steps between cuts (an epoch)."
)
_command.number("decay_rate", 0.5, "step: the factor of each cut.")

bank_flags.define(_command)

_command.section("Reporting (an interval of 0 means only at the end)")
_command.integer("log_every", None, "Steps between reports of the training loss: 100, or a short epoch.", minimum=0)
_command.integer("eval_every", None, "Steps between validations: 500, or a short epoch.", minimum=0)
_command.integer("checkpoint_every", 500, "Steps between checkpoints.", minimum=0)
_command.integer("keep_checkpoints", 3, "How many of the last checkpoints to keep, besides the best.")
_command.switch("plots", None, "Draw loss.png and forecast.png. By default, if matplotlib is installed.")
_command.switch("tensorboard", None, "Write events to MODEL_DIR/tensorboard. By default, if TensorBoard is installed.")

# The flags that only some tasks take.
_FLAGS_OF = {
    "text": ("tokens", "max_vocabulary", "sample_length", "encoding"),
    "series": (*table_flags.COLUMNS, *table_flags.READING, "horizon", "season", "test_fraction", "encoding"),
    "arrays": ("mask_value", "y_per", "y_kind", "bidirectional", "test_fraction"),
}
_NOUNS = {"text": "text", "series": "a table", "arrays": "arrays"}


def _task(data: str | None) -> str:
    """Refuses a flag that the task would ignore. One that turns something off is harmless."""
    flags = _command.flags
    given = [name for name in flags if flags[name].present and flags[name].value not in (False, flags[name].default)]
    task = flags.task
    if task == "auto":
        task = reading.task_of(data)
        if task == "text" and {*given} & {*_FLAGS_OF["series"]} - {*_FLAGS_OF["text"], *_FLAGS_OF["arrays"]}:
            task = "series"
    if task != "text" and data is None:
        raise InputError(f"--data is required to train on {_NOUNS[task]}.")
    if task != "arrays" and flags.bidirectional:
        raise InputError(
            f"--bidirectional is for arrays. A model of {_NOUNS[task]} predicts what comes next, which a backward "
            "pass would show it, and a backward pass has no state to carry into the next window."
        )
    for name in given:
        owners = [_NOUNS[each] for each, names in _FLAGS_OF.items() if name in names]
        if owners and name not in _FLAGS_OF[task]:
            raise InputError(
                f"--{name} is for {' or '.join(owners)}, and {data or 'the demo'} is read as {_NOUNS[task]}. Leave "
                "the flag out, or say --task."
            )
    return task


def _settings() -> Settings:
    values = _command.values(field.name for field in dataclasses.fields(Settings) if field.name != "table")
    # Like any flag, the last --data counts; but each may name a file that gets a model.
    files = (values["data"] or [])[0 if _command.flags.one_model_per == "file" else -1 :]
    values |= {"data": ",".join(files) if files else None, "learning_rate": bank_flags.learning_rates(_command)[0]}
    for name in ("data", "valid_data", "test_data", "model_dir", "init_from"):
        if values[name] == "":  # Most often an unset shell variable.
            raise InputError(f"--{name} is empty. Give it a path, or leave it out.")
    if values["strategy"] == "one_device" and values["replicas"] not in (None, 1):
        raise InputError(f"--strategy=one_device has 1 replica, not --replicas={values['replicas']}. Use mirrored.")
    for name in ("decay_after", "decay_steps", "decay_rate"):
        if values["schedule"] == "constant" and _command.flags[name].present:
            raise InputError(f"--{name} has no effect on a constant rate. Add --schedule=cosine or --schedule=step.")
    if values["precision"] in ("float16", "bfloat16"):
        values["precision"] = f"mixed_{values['precision']}"
    if values["plots"] and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plots needs matplotlib: pip install 'tfdist-rnn[plots]'")
    try:
        values["mask_value"] = None if values["mask_value"] is None else float(values["mask_value"])
    except ValueError:
        raise InputError(f"--mask_value must be a number or nan; got {values['mask_value']!r}.") from None
    table = table_flags.table_values(_command, (*table_flags.COLUMNS, *table_flags.READING, "encoding"))
    values["task"] = _task(values["data"])
    return Settings(**values, table=TableOptions(**table))


def _checked(argv: Sequence[str]) -> Settings:
    """For `launch`, which refuses bad flags before it starts a cluster."""
    _command.parse(argv)
    settings = _settings()
    bank_flags.bank_settings(_command, settings)
    return settings


def _launch_locally(settings: Settings, argv: Sequence[str]) -> int:
    servers = _command.flags.parameter_servers if settings.strategy == "parameter_server" else 0
    job = Job(
        cluster=local_cluster(_command.flags.workers, servers),
        command=[sys.executable, *TRAINER, *argv],
        log_dir=storage.join(settings.run_dir if storage.is_local(settings.run_dir) else "runs", "logs"),
        deadlines=Deadlines.resolve(settings.startup_timeout, settings.peer_timeout),
        max_restarts=DEFAULT_MAX_RESTARTS,
        prefix_results=False,
    )
    return launch(job)


def _train(argv: Sequence[str]) -> int | None:
    settings = _settings()
    bank = bank_flags.bank_settings(_command, settings)
    if settings.describe:
        print(json.dumps(reading.describe(settings), indent=1))
        return None
    if settings.strategy in CLUSTER_STRATEGIES and find_membership(settings.strategy) is None:
        return _launch_locally(settings, argv)
    from tfdist_rnn.tasks import bank_job, job

    if bank is None:
        job.train(settings)
    else:
        bank_job.train(settings, bank)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    status = _command.run(lambda _: _train(argv), argv)
    lifecycle.exit_if_joined(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
