"""`Trainer`: `fit`, `evaluate` and `predict` for a Keras model on `Streams`, under any strategy."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn import storage
from tfdist_rnn.checkpoint.handler import CheckpointHandler, writes_files
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import InputError, require_count
from tfdist_rnn.state.manager import strategy_of
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training import events, inspection
from tfdist_rnn.training.agreement import Agreement
from tfdist_rnn.training.asynchronous import AsynchronousLoop
from tfdist_rnn.training.evaluator import follow_checkpoints
from tfdist_rnn.training.fit_arguments import explained, last_step_of, require_scorable, require_streams
from tfdist_rnn.training.loop import Loop
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.predictions import Predictor
from tfdist_rnn.training.reports import ReportLog
from tfdist_rnn.training.run import History, Run, RunPlan
from tfdist_rnn.training.strategies import replica_devices
from tfdist_rnn.training.synchronous import SynchronousLoop


class Trainer:
    """Trains under the strategy that the model was built in. The number of replicas changes only the speed.

    Args:
        model: Compiled with a loss for `evaluate`, and with an optimizer too for `fit`. Metrics apply, and so do the
            optimizer's clipping and gradient accumulation.
        model_dir: Where checkpoints and `metrics.jsonl` go, and where `fit` resumes from. `None` writes nothing.
        seed: Determines the dropout masks.
        log_every: Steps between reports of the training loss. For each interval, 0 means only at the end.
        eval_every: Steps between validations. By default, an epoch.
        checkpoint_every: Steps between checkpoints. A new lowest validation loss is saved too.
        keep_checkpoints: How many of the last checkpoints to keep, besides the best.
        metadata: JSON values to store in each checkpoint, such as a vocabulary.
        lanes: Under parameter servers, the number of groups of streams that advance apart. By default, one per worker.
        tensorboard: Whether to write events to `model_dir/tensorboard`. By default, if TensorBoard is installed.
        verbose: Whether to show progress on stderr.
    """

    def __init__(
        self,
        model: keras.Model,
        model_dir: storage.PathLike | None = None,
        *,
        seed: int = 0,
        log_every: int = 100,
        eval_every: int | None = None,
        checkpoint_every: int = 1000,
        keep_checkpoints: int = 3,
        metadata: Mapping[str, Any] | None = None,
        lanes: int | None = None,
        tensorboard: bool | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise InputError(f"The trainer needs a keras.Model, not {type(model).__name__}.")
        self.model = model
        self.model_dir = None if model_dir is None else storage.normalise(model_dir)
        self.strategy = strategy_of(model)
        self._seed = require_count("seed", seed, minimum=0)
        self._log_every = require_count("log_every", log_every, minimum=0)
        self._eval_every = None if eval_every is None else require_count("eval_every", eval_every, minimum=0)
        self._checkpoint_every = require_count("checkpoint_every", checkpoint_every, minimum=0)
        self._keep_checkpoints = require_count("keep_checkpoints", keep_checkpoints)
        self._metadata = metadata
        self._lanes = None if lanes is None else require_count("lanes", lanes)
        self._is_chief = writes_files(self.strategy) and not lifecycle.is_evaluator()
        self._workers = Agreement(self.strategy)
        self._verbose = verbose and self._is_chief
        self._log = ReportLog(self.model_dir, writes=self._is_chief)
        self._loops: dict[bool, tuple[Any, Loop, Objective]] = {}
        self._events = events.Events(self.model_dir if events.wanted(tensorboard) and self._is_chief else None)
        self._predictors: dict[str, Predictor] = {}
        self._introduced = False
        PureStep(model)  # Refuses a model that it cannot run.

    def fit(
        self,
        streams: Streams,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validation_data: Streams | None = None,
        test_data: Streams | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> History:
        """Trains until every stream has advanced `steps` windows or `epochs` epochs, whichever is first.

        Both count from the start of the run, so the same call resumes an interrupted one. With neither, one epoch.
        `test_data` is scored once, at the end. An `evaluator` task scores each checkpoint in place of training.

        Raises:
            Interrupted: After saving, on SIGTERM or Ctrl-C.
            NonFiniteLossError: If training diverges.
            ClusterError: If a task of the cluster is lost.
            CheckpointError: If `model_dir` is in use, cannot be written, or holds another run.
        """
        self._require_scorable(streams=streams, validation_data=validation_data, test_data=test_data)
        if self.model.optimizer is None:
            raise InputError("fit needs an optimizer: call model.compile(optimizer, loss).")
        plan = RunPlan(
            streams=streams,
            validation_data=validation_data,
            test_data=test_data,
            last_step=last_step_of(streams, epochs, steps),
            log_every=self._log_every,
            eval_every=len(streams) if self._eval_every is None else self._eval_every,
            checkpoint_every=self._checkpoint_every,
            callbacks=list(callbacks or []),
            metadata=self._metadata,
            workers=self._workers,
            is_chief=self._is_chief,
            verbose=self._verbose,
        )
        if lifecycle.is_evaluator():
            return self._follow_checkpoints(plan)
        with explained():
            loop, objective = self._loop_for(streams, training=True)
            handler = None
            if self.model_dir is not None:
                handler = CheckpointHandler(self.model_dir, self.model, state=loop.manager, keep=self._keep_checkpoints)
            with handler or contextlib.nullcontext():
                return Run(plan, self.model, loop, objective, self._log, self._events, handler)()

    def evaluate(self, streams: Streams) -> dict[str, float]:
        """The loss and metrics over one epoch, from a zero state. Training's own state is untouched."""
        self._require_scorable(streams=streams)
        with explained():
            loop, objective = self._loop_for(streams, training=False)
            return objective.results(loop.evaluate(streams))

    def predict(self, streams: Streams) -> Any:
        """The model's outputs over one epoch from a zero state, as NumPy arrays in the order of the data as given.

        For a series, `[time, ...]`. For sequences, `[sequences, ...]`, or `[sequences, steps, ...]` with 0 on the
        padding. Every worker of a cluster must call it, and each gets the whole result.
        """
        require_streams(streams=streams)
        with explained():
            signature = Predictor.signature(streams)
            if signature not in self._predictors:
                self._predictors[signature] = Predictor(self.model, self.strategy, streams)
            return self._predictors[signature](streams)

    def _require_scorable(self, **arguments: Streams | None) -> None:
        require_streams(**arguments)
        inspection.require_trainable(self.model)
        for name, streams in arguments.items():
            if streams is not None:
                require_scorable(PureStep(self.model), name, streams)

    def _loop_for(self, streams: Streams, training: bool) -> tuple[Loop, Objective]:
        """The same data and compilation keep their traced loop, and with it their cursor and state."""
        trainable = [id(weight) for weight in self.model.trainable_weights]
        key = (streams._fingerprint, self.model.optimizer, self.model.loss, trainable)
        if training not in self._loops or self._loops[training][0] != key:
            example = streams.window_at(0)
            objective = Objective(self.model, example, inspection.output_specs(self.model, example, self.strategy))
            step = PureStep(self.model, self._seed)
            if training and not self._introduced:
                inspection.check_kernels(step, replica_devices(self.strategy)[0], self._verbose)
                if self._is_chief:
                    inspection.warn_of_replica_dependence(step)
                self._introduced = True
            key = (*key[:3], [id(weight) for weight in self.model.trainable_weights])  # It may just have been built.
            self._loops[training] = key, self._new_loop(step, objective, streams, training), objective
        return self._loops[training][1:]

    def _new_loop(self, step: PureStep, objective: Objective, streams: Streams, training: bool) -> Loop:
        if isinstance(self.strategy, tf.distribute.ParameterServerStrategy):
            return AsynchronousLoop(step, objective, self.strategy, streams, training, self._lanes)
        return SynchronousLoop(step, objective, self.strategy, streams, training)

    def _follow_checkpoints(self, plan: RunPlan) -> History:
        data = plan.validation_data
        if lifecycle.joined is None or self.model_dir is None or data is None:
            raise InputError("An evaluator task needs a model directory and validation data.")
        self._loop_for(data, training=False)  # Builds the model.
        history = History()
        history.reports = follow_checkpoints(
            lifecycle.joined, self.model, self.model_dir, plan.last_step, lambda: self.evaluate(data)
        )
        history.step = max((report["step"] for report in history.reports), default=0)
        return history
