"""`Trainer`: `fit`, `evaluate` and `predict` for a Keras model on `Streams`, under any strategy."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfdist_rnn import storage
from tfdist_rnn._compat.legacy import require_keras_3
from tfdist_rnn.checkpoint.format import require_json
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.cluster.consensus import Consensus
from tfdist_rnn.cluster.role import role_of
from tfdist_rnn.data.batch_source import BatchSource
from tfdist_rnn.data.streams import Streams, source_of
from tfdist_rnn.errors import InputError, require_count
from tfdist_rnn.nested import Nested
from tfdist_rnn.state.manager import strategy_of
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training import inspection
from tfdist_rnn.training.engine import Engine
from tfdist_rnn.training.evaluator import follow_checkpoints
from tfdist_rnn.training.plan import Plan, errors_explained, make_plan, require_scorable
from tfdist_rnn.training.reporting import events
from tfdist_rnn.training.reporting.reports import ReportLog
from tfdist_rnn.training.run import History, Outputs, Run
from tfdist_rnn.training.run_state import Intervals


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

    Examples:
        >>> layer = tfdist_rnn.CudnnLSTM(8, stateful=True, return_sequences=True)
        >>> model = keras.Sequential([keras.Input((None, 1)), layer, keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> wave = np.sin(np.arange(401) / 10)[:, None]
        >>> streams = tfdist_rnn.Streams.from_series(wave[:-1], wave[1:], batch_size=4, window=10)
        >>> trainer = tfdist_rnn.Trainer(model, "runs/wave", verbose=False)
        >>> trainer.fit(streams, epochs=2).step
        20
        >>> trainer.predict(streams).shape
        (400, 1)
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
        require_keras_3(model)
        if not isinstance(model, keras.Model):
            raise InputError(f"The trainer needs a keras.Model, not {type(model).__name__}.")
        PureStep(model)  # Refuses a model that it cannot run.
        self.model = model
        self.model_dir = None if model_dir is None else storage.normalise(model_dir)
        self.strategy = strategy_of(model)
        self._intervals = Intervals(log_every, eval_every, checkpoint_every)
        self._metadata = require_json(metadata) if self.model_dir else metadata
        self._role, self._workers = role_of(self.strategy), Consensus(self.strategy)
        is_chief = self._role.is_chief
        self._outputs = Outputs(
            store=None if self.model_dir is None else Store(self.model_dir),
            keep_checkpoints=require_count("keep_checkpoints", keep_checkpoints),
            log=ReportLog(self.model_dir, writes=is_chief),
            events=events.Events(self.model_dir if events.wanted(tensorboard) and is_chief else None),
            is_chief=is_chief,
            verbose=verbose and is_chief,
        )
        seed = require_count("seed", seed, minimum=0)
        lanes = None if lanes is None else require_count("lanes", lanes)
        self._engine = Engine(model, self.strategy, seed, lanes, is_chief, self._outputs.verbose)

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

        A second call goes on from the model as it is then, with whatever you have changed in between.

        Raises:
            Interrupted: After saving, on SIGTERM or Ctrl-C.
            NonFiniteLossError: If training diverges.
            ClusterError: If a task of the cluster is lost.
            CheckpointError: If `model_dir` is in use, cannot be written, or holds another run.
        """
        plan = make_plan(streams, validation_data, test_data, epochs, steps, self._intervals, self._metadata)
        self._prepare(plan.sources)
        if self.model.optimizer is None:
            raise InputError("fit needs an optimizer: call model.compile(optimizer, loss).")
        if self._role.is_evaluator:
            return self._follow_checkpoints(plan)
        if self.model_dir is not None:
            self._outputs.store = Store(self.model_dir)  # What an earlier call found whole may since be damaged.
        store = self._outputs.store if self._role.is_chief else None
        with errors_explained(self._role), store.locked() if store else contextlib.nullcontext():
            return Run(plan, self._engine, self._outputs, self._workers, list(callbacks or []))()

    def evaluate(self, streams: Streams) -> dict[str, float]:
        """The loss and metrics over one epoch, from a zero state. Training's own state is untouched."""
        source = source_of(streams)
        self._prepare({"streams": source})
        with errors_explained(self._role):
            return self._engine.evaluate(source)

    def predict(self, streams: Streams) -> Nested:
        """The model's outputs over one epoch from a zero state, as NumPy arrays in the order of the data as given.

        For a series, `[time, ...]`. For sequences, `[sequences, ...]`, or `[sequences, steps, ...]` with 0 on the
        padding. Every worker of a cluster must call it, and each gets the whole result.
        """
        self._engine.drop_stale_traces()
        with errors_explained(self._role):
            return self._engine.predict(source_of(streams))

    def _prepare(self, sources: Mapping[str, BatchSource]) -> None:
        inspection.require_trainable(self.model)
        self._engine.drop_stale_traces()
        for name, source in sources.items():
            require_scorable(PureStep(self.model), name, source)

    def _follow_checkpoints(self, plan: Plan) -> History:
        data = plan.valid
        if self._role.task is None or self.model_dir is None or data is None:
            raise InputError("An evaluator task needs a model directory and validation data.")
        self._engine.evaluation_loop(data)  # Builds the model.
        history = History()
        history.reports = follow_checkpoints(
            self._role.task, self.model, self.model_dir, plan.last_step, lambda: self._engine.evaluate(data)
        )
        history.step = max((report["step"] for report in history.reports), default=0)
        return history
