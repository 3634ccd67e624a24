"""Trains a stateful language model. The result does not depend on the strategy or the number of replicas.

Running the same command again resumes. With no --data, it trains for about a minute on Python's help text.
"""

import dataclasses
import sys
from collections.abc import Sequence

from tfdist_rnn import storage
from tfdist_rnn.cli.command import Command
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.cluster.job import DEFAULT_MAX_RESTARTS, TRAINER, Job, local_cluster
from tfdist_rnn.cluster.launcher import launch
from tfdist_rnn.cluster.membership import CLUSTER_STRATEGIES, STRATEGIES, Deadlines, find_membership
from tfdist_rnn.errors import InputError
from tfdist_rnn.tasks.settings import Settings

_command = Command("train", __doc__)

_command.section("Run")
_command.choice("strategy", "auto", STRATEGIES, "auto follows TF_CONFIG or Slurm, and otherwise uses every GPU.")
_command.integer("replicas", None, "In each process. By default one per GPU; without a GPU, 2 under mirrored.")
_command.text("model_dir", None, "For checkpoints and metrics.jsonl. By default runs/NAME, after the data file.")
_command.integer("steps", None, "Train until every stream has advanced this many windows.", minimum=0)
_command.integer("epochs", None, "Train until this many passes are done. With neither limit, 10.", minimum=0)
_command.integer("seed", 0, "Determines the initial weights, the dropout and the sample.", minimum=0)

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
_command.text("data", None, "A text file, which may be compressed.")
_command.text("valid_data", None, "Validation text. By default, the end of --data.")
_command.text("test_data", None, "Text to score once, at the end.")
_command.number("valid_fraction", 0.05, "The share of --data held out without --valid_data; 0 for none.", below=1)
_command.text("encoding", None, "The files' encoding. UTF-8, UTF-16, UTF-32 and Latin-1 are detected.")
_command.choice("tokens", "char", ["char", "word"], "Words are split at white space, with <eos> for a line end.")
_command.integer("max_vocabulary", 50_000, "Rarer tokens than these count as unknown.", minimum=2)
_command.integer("batch_size", 50, "The number of streams in the whole job.")
_command.integer("eval_batch_size", None, "Streams for validation and test. By default, up to --batch_size.")
_command.integer("window", 50, "Time steps per training step.")
_command.switch("carry_state", True, "Carry the state from each window to the next.")

_command.section("Model")
_command.choice("cell", "lstm", ["lstm", "gru"], "The recurrent cell.")
_command.integer("units", 128, "The width of the embedding and of each layer.")
_command.integer("num_layers", 2, "Recurrent layers.")
_command.number("dropout", 0.0, "Dropout before each layer and after the last.", below=1)
_command.choice("kernel", "auto", ["auto", "cudnn", "fused", "reference"], "auto is cudnn on a GPU and fused on a CPU.")
_command.choice(
    "precision",
    "float32",
    ["float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16"],
    "Weights stay in float32, so float16 and bfloat16 mean the mixed forms.",
)

_command.section("Optimizer")
_command.choice("optimizer", "adam", ["adam", "sgd", "rmsprop"], "With Keras's defaults.")
_command.number("learning_rate", 0.002, "The rate, before any warm-up or decay.")
_command.number("clip_norm", 5.0, "The limit on the gradient's global norm; 0 for none.")
_command.choice("schedule", "constant", ["constant", "cosine", "step"], "How the rate decays.")
_command.integer("warmup_steps", 0, "Steps over which the rate rises from 0.", minimum=0)
_command.integer("decay_after", 0, "Epochs before the decay starts; at least 1 for step.", minimum=0)
_command.integer(
    "decay_steps", None, "cosine: steps to reach 0 (the rest of the run). step: steps between cuts (an epoch)."
)
_command.number("decay_rate", 0.5, "step: the factor of each cut.")

_command.section("Reporting (an interval of 0 means only at the end)")
_command.integer("log_every", 100, "Steps between reports of the training loss.", minimum=0)
_command.integer("eval_every", 500, "Steps between validations.", minimum=0)
_command.integer("checkpoint_every", 500, "Steps between checkpoints.", minimum=0)
_command.integer("keep_checkpoints", 3, "How many of the last checkpoints to keep, besides the best.")
_command.integer("sample_length", 300, "Tokens to generate for the closing summary.", minimum=0)


def _settings() -> Settings:
    values = _command.values(field.name for field in dataclasses.fields(Settings))
    for name in ("data", "valid_data", "test_data", "model_dir"):
        if values[name] == "":  # Most often an unset shell variable.
            raise InputError(f"--{name} is empty. Give it a path, or leave it out.")
    if values["strategy"] == "one_device" and values["replicas"] not in (None, 1):
        raise InputError(f"--strategy=one_device has 1 replica, not --replicas={values['replicas']}. Use mirrored.")
    for name in ("decay_after", "decay_steps", "decay_rate"):
        if values["schedule"] == "constant" and _command.flags[name].present:
            raise InputError(f"--{name} has no effect on a constant rate. Add --schedule=cosine or --schedule=step.")
    if values["precision"] in ("float16", "bfloat16"):
        values["precision"] = f"mixed_{values['precision']}"
    return Settings(**values)


def _checked(argv: Sequence[str]) -> Settings:
    """For `launch`, which refuses bad flags before it starts a cluster."""
    _command.parse(argv)
    return _settings()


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
    if settings.strategy in CLUSTER_STRATEGIES and find_membership(settings.strategy) is None:
        return _launch_locally(settings, argv)
    from tfdist_rnn.tasks import job

    job.train(settings)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    status = _command.run(lambda _: _train(argv), argv)
    if lifecycle.joined is not None:
        lifecycle.exit_task(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
