"""`ModelBank`: `fit` for many independent models at once."""

import collections
import contextlib
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn import storage
from tfdist_rnn.bank import architecture, workers
from tfdist_rnn.bank.architecture import Builder
from tfdist_rnn.bank.member import Archive, MemberResult, Seat
from tfdist_rnn.bank.names import member_directories, member_path
from tfdist_rnn.bank.run import BankRun, Designs, Options
from tfdist_rnn.bank.terms import MAX_MEMBERS, MODES, NO_SERVERS, require_no_single_run
from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.handler import require_json, writes_files
from tfdist_rnn.checkpoint.lock import locked
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.data.sequence_streams import SequenceStreams
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import CheckpointError, InputError, require_choice, require_count
from tfdist_rnn.training.agreement import Agreement
from tfdist_rnn.training.fit_arguments import Plan, explained, last_step_of, require_streams
from tfdist_rnn.training.strategies import replica_devices
from tfdist_rnn.training.trainer import Trainer


class ModelBank:
    """Trains many models in one traced step. Each member ends as a `Trainer` with its seed and data would leave it.

    Wherever an argument is described as "for each", it is one value for all members, or a list with one for each.

    Args:
        build: For each: a function without arguments that returns a new, compiled Keras model. It is called after
            `keras.utils.set_random_seed` with the member's seed. Stock LSTM, GRU and Dropout layers are converted.
        members: How many, to be named "0", "1", and so on; or their names.
        model_dir: Each member gets an ordinary model directory under `members/`, and `fit` resumes from them. `None`
            writes nothing.
        seed: Member k has the seed `seed + k`, for its initial weights and its dropout. Or a list of seeds.
        learning_rate: For each: replaces the constant rate that its model was compiled with.
        patience: A member stops once this many validations in a row have not lowered its loss.
        strategy: Members are dealt out to its devices and workers. By default, the one whose scope this is made in.
        mode: "stacked" computes members as batched products, and "side_by_side" each with the ordinary kernel. "auto"
            stacks them where that is possible and faster.
        group_size: The most members that a device computes in one call. By default, as many as fit about 1 GiB.
        pad: Lets members whose batch sizes or windows differ share a step, by padding them. It is right for a model
            that does not mix rows, and mixes time steps only in recurrent layers.
        log_every: For each; as for `Trainer`. So are `eval_every`, `checkpoint_every` and `metadata`.
        keep_checkpoints: How many of its last checkpoints a member keeps, besides its best.
        verbose: Whether to show progress on stderr.
    """

    def __init__(
        self,
        build: Builder | Sequence[Builder],
        members: int | Sequence[str],
        model_dir: storage.PathLike | None = None,
        *,
        seed: int | Sequence[int] = 0,
        learning_rate: float | Sequence[float] | None = None,
        patience: int | None = None,
        strategy: tf.distribute.Strategy | None = None,
        mode: str = "auto",
        group_size: int | None = None,
        pad: bool = False,
        log_every: int | Sequence[int] = 100,
        eval_every: int | Sequence[int] | None = None,
        checkpoint_every: int | Sequence[int] = 1000,
        keep_checkpoints: int = 3,
        metadata: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        verbose: bool = True,
    ) -> None:
        self.names = _names(members)
        self.model_dir = None if model_dir is None else storage.normalise(model_dir)
        self.strategy = strategy or tf.distribute.get_strategy()
        if isinstance(self.strategy, tf.distribute.ParameterServerStrategy) or lifecycle.is_evaluator():
            raise InputError(NO_SERVERS)
        require_choice("mode", mode, MODES)
        self._options = Options(
            devices=replica_devices(self.strategy),
            mode=mode,
            group_size=None if group_size is None else require_count("group_size", group_size),
            pad=pad,
            patience=None if patience is None else require_count("patience", patience),
            verbose=verbose and writes_files(self.strategy),
        )
        self._intervals = [
            self._counts(name, value, optional=name == "eval_every")
            for name, value in {
                "log_every": log_every,
                "eval_every": eval_every,
                "checkpoint_every": checkpoint_every,
            }.items()
        ]
        self._metadata = [require_json(each) for each in self._for_each("metadata", metadata)]
        seeds = self._counts("seed", seed)
        keep = require_count("keep_checkpoints", keep_checkpoints)
        columns = self.names, seeds, self._for_each("build", build), self._for_each("learning_rate", learning_rate)
        self._seats = [
            Seat(
                name=name,
                seed=_require_seed(own_seed if _is_list(seed) else own_seed + index),
                build=_require_builder(builder),
                rate=None if rate is None else _require_rate(rate),
                archive=Archive(self.model_dir and member_path(self.model_dir, directory), keep),
            )
            for index, (name, own_seed, builder, rate, directory) in enumerate(
                zip(*columns, member_directories(self.names), strict=True)
            )
        ]
        self._designs = Designs(self._options)
        self._agreement = Agreement(self.strategy)

    def fit(
        self,
        streams: Streams | Sequence[Streams],
        *,
        epochs: int | Sequence[int] | None = None,
        steps: int | Sequence[int] | None = None,
        validation_data: Streams | Sequence[Streams | None] | None = None,
        test_data: Streams | Sequence[Streams | None] | None = None,
    ) -> list[MemberResult]:
        """`Trainer.fit` for every member. Each argument is for each, and an epoch is one of the member's own data.

        Given one `Streams` that shuffles, member k adds k to its seed. A member that diverges is frozen, and its
        result says so.

        Raises:
            Interrupted: After saving, on SIGTERM or Ctrl-C.
            ClusterError: If a worker is lost.
            CheckpointError: If `model_dir` is in use, cannot be written, or holds another run.
        """
        _require_no_scope()
        plans = list(zip(self._seats, self._plans(streams, epochs, steps, validation_data, test_data), strict=True))
        holds = self.model_dir is not None and writes_files(self.strategy)
        with explained(), locked(self.model_dir) if self.model_dir and holds else contextlib.nullcontext():
            if self.model_dir is not None:
                require_no_single_run(self.model_dir)
            self._agreement.require_same({"members": [(seat.name, seat.seed, plan.last_step) for seat, plan in plans]})
            own = [plans[index] for index in workers.own_members(self.strategy, len(plans))]
            results = workers.all_results(self.strategy, BankRun(own, self._designs, self._options, self._agreement)())
        by_name = {result.name: result for result in results}
        return [by_name[name] for name in self.names]

    def model(self, member: int | str, *, best: bool = False) -> keras.Model:
        """A new, ordinary model with a member's weights: its last, or those with its lowest validation loss.

        `member` is a name or a place. Before any `fit`, and with nothing in `model_dir`, the weights are its first.
        """
        seat = self._seat(member)
        checkpoint = seat.archive.best() if best else seat.archive.latest()
        if checkpoint is None and best:
            raise CheckpointError(f"Member {seat.name!r} has no checkpoint with a validation loss.")
        design = self._designs.of.get(seat.build)
        model = architecture.build_model(seat.build, seat.seed, design and design.cohort.template.example)
        model = architecture.with_our_layers(model)
        if seat.rate is not None:
            model.optimizer.learning_rate = seat.rate
        if checkpoint is not None:
            variables.load_weights(model, checkpoint.weights, checkpoint.path)
        return model

    def predict(self, streams: Streams | Sequence[Streams], *, best: bool = False) -> list[Any]:
        """What `Trainer.predict` gives for each member's `model`. `streams` is for each."""
        shared: dict[Hashable, Trainer] = {}  # Members that differ only in their weights share a traced function.
        members = []
        for name in self.names:
            model = self.model(name, best=best)
            constants = [value.tobytes() for value in architecture.start_of(model, None).constants.values()]
            key = self._seat(name).build, *constants
            members.append((shared.setdefault(key, Trainer(model, verbose=False)), model.get_weights()))
        outputs = []
        for (trainer, weights), own in zip(members, self._for_each("streams", streams), strict=True):
            trainer.model.set_weights(weights)
            outputs.append(trainer.predict(own))
        return outputs

    @property
    def modes(self) -> dict[str, tuple[str, str]]:
        """For each member that this process has trained: "stacked" or "side_by_side", and the reason."""
        designs = self._designs.of
        return {seat.name: designs[seat.build].cohort.choice for seat in self._seats if seat.build in designs}

    def _seat(self, member: int | str) -> Seat:
        if member in self.names:
            return self._seats[self.names.index(str(member))]
        if isinstance(member, str) or not -len(self.names) <= member < len(self.names):
            raise InputError(f"There is no member {member!r}. The {len(self.names)} names begin {self.names[:5]}.")
        return self._seats[member]

    def _plans(self, streams: Any, epochs: Any, steps: Any, validation_data: Any, test_data: Any) -> list[Plan]:
        data = [
            self._for_each("streams", streams),
            self._for_each("validation_data", validation_data),
            self._for_each("test_data", test_data),
        ]
        if isinstance(streams, SequenceStreams) and streams._shuffle:
            data[0] = [_reshuffled(streams, index) for index in range(len(self.names))]
        limits = self._for_each("epochs", epochs), self._for_each("steps", steps)
        plans = []
        for train, valid, test, *limit, log_every, eval_every, checkpoint_every, metadata in zip(
            *data, *limits, *self._intervals, self._metadata, strict=True
        ):
            require_streams(streams=train, validation_data=valid, test_data=test)
            if valid is None and self._options.patience:
                raise InputError("patience needs validation data for every member.")
            plans.append(
                Plan(
                    streams=train,
                    validation_data=valid,
                    test_data=test,
                    last_step=last_step_of(train, *limit),
                    log_every=log_every,
                    eval_every=len(train) if eval_every is None else eval_every,
                    checkpoint_every=checkpoint_every,
                    metadata=metadata,
                )
            )
        return plans

    def _for_each(self, name: str, value: Any) -> list[Any]:
        if not _is_list(value):
            return [value] * len(self.names)
        if len(value) != len(self.names):
            raise InputError(
                f"{name} has {len(value)} entries, and the bank has {len(self.names)} members. Give one for all, or a "
                "list with one for each."
            )
        return list(value)

    def _counts(self, name: str, value: Any, optional: bool = False) -> list[Any]:
        values = self._for_each(name, value)
        return [None if each is None and optional else require_count(name, each, minimum=0) for each in values]


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or (
        isinstance(value, np.ndarray) and value.ndim == 1
    )


def _names(members: Any) -> list[str]:
    count = len(members) if _is_list(members) else require_count("members", members)
    if not 1 <= count <= MAX_MEMBERS:
        raise InputError(f"A bank has 1 to {MAX_MEMBERS:,} members, not {count:,}.")
    names = list(map(str, members if _is_list(members) else range(count)))
    name, uses = collections.Counter(names).most_common(1)[0]
    if uses > 1:
        raise InputError(f"{uses} members are named {name!r}. Give each a name of its own.")
    return names


def _reshuffled(streams: SequenceStreams, offset: int) -> Streams:
    return SequenceStreams(streams._sequences, streams.batch_size, streams.window, True, streams._seed + offset)


def _require_builder(builder: Any) -> Builder:
    if isinstance(builder, keras.Layer) or not callable(builder):
        raise InputError(
            f"build must be a function that returns a new, compiled model, not a {type(builder).__name__}."
        )
    return builder


def _require_seed(seed: int) -> int:
    if seed >= 2**32:
        raise InputError(f"A member's seed must be below 2**32, got {seed}.")
    return seed


def _require_rate(rate: Any) -> float:
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise InputError(f"learning_rate must be a finite number of at least 0, got {rate!r}.")
    return float(rate)


def _require_no_scope() -> None:
    if tf.distribute.has_strategy():
        raise InputError(
            "Call ModelBank.fit outside strategy.scope(). Members are dealt out to the devices, not copied to each."
        )
