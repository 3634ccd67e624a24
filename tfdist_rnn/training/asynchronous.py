"""Training under parameter servers. The coordinator keeps the state, and sends it with each closure.

Streams are grouped in lanes, and a lane has one closure in flight. So a stream sees its windows in order whichever
worker runs them, and a closure that is retried after a failure starts from the same state.
"""

import functools
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.data.streams import Streams, Window
from tfdist_rnn.errors import InputError
from tfdist_rnn.state.host_state import HostState
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.state.shares import Shares
from tfdist_rnn.training import keras_internals
from tfdist_rnn.training.loop import STEPS_PER_CALL, Loop
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.server_updates import ServerUpdater, lookups_on_servers
from tfdist_rnn.training.steps import Outcome, Steps, flat, specs_of, stacked_windows, unflat

# Lanes meet at least this often, which bounds how far they drift apart and how stale the progress shown is.
_SECONDS_BETWEEN_MEETINGS = 10.0
_scheduling = threading.Lock()  # `schedule` sets flags on the strategy while it traces.


class _Lanes:
    """Advances the streams of one `HostState`, lane by lane."""

    def __init__(
        self,
        step: PureStep,
        objective: Objective,
        strategy: tf.distribute.Strategy,
        streams: Streams,
        lanes: int,
        training: bool,
    ) -> None:
        self.manager = HostState(step, streams.batch_size)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._streams_of = np.array_split(np.arange(streams.batch_size), lanes)
        self._rows = len(self._streams_of[0])  # One trace serves every lane; a shorter one is padded.
        self._updater = updater = ServerUpdater(step.model, strategy, lanes) if training else None
        shares = Shares(strategy, self._rows)
        steps = Steps(step, objective, shares, updater)
        example = self._share(stacked_windows(streams, 0, 1), 0)

        def run(
            position: tf.Tensor, state: ModelState, parts: list[tf.Tensor]
        ) -> tuple[ModelState, tf.Tensor, tf.Tensor]:
            cursor, first_stream, lane, lead = tf.unstack(position)
            if updater:
                updater.lane, updater.lead = lane, lead
            with lookups_on_servers(list(step.layers.values())), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")  # The few rows that were fetched.
                state, losses, sums = steps(shares.split(state), unflat(parts, example), cursor, first_stream)
            return shares.gather(state), losses, sums

        state_specs = {name: tf.TensorSpec.from_tensor(part) for name, part in step.zero_state(self._rows).items()}
        signature = [tf.TensorSpec([4], tf.int64), state_specs, specs_of(example)]
        self.function = tf.function(run, input_signature=signature, autograph=False)

    def _padded(self, lane: int) -> np.ndarray:
        own = self._streams_of[lane]
        return np.minimum(own[0] + np.arange(self._rows), own[-1])

    def _share(self, windows: Window, lane: int) -> Window:
        rows, real = self._padded(lane), len(self._streams_of[lane])
        windows = tf.nest.map_structure(lambda part: None if part is None else part[:, rows], windows)
        for flags in tf.nest.flatten(windows.counted):
            if flags is not None:
                flags[:, real:] = False
        return windows

    def advance(self, streams: Streams, most: int, should_meet: Callable[[], bool]) -> Outcome:
        """Once `should_meet`, the lanes stop at the window that the foremost has reached."""
        start, state = self.manager.cursor, self.manager.gather()
        lead = self._updater.release() - start if self._updater else 0
        lanes, goal, furthest, lock = len(self._streams_of), start + most, start, threading.Lock()
        # Lanes that keep pace want the same windows, and each takes its own rows of them.
        windows_at = functools.lru_cache(maxsize=4)(functools.partial(stacked_windows, streams))

        def run_lane(lane: int) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
            nonlocal goal, furthest
            own = {name: part[self._padded(lane)] for name, part in state.items()}
            cursor = start
            all_losses: list[np.ndarray] = []
            all_sums: list[np.ndarray] = []
            while True:
                with lock:
                    count = min(STEPS_PER_CALL, goal - cursor)
                    furthest = max(furthest, cursor + count)
                    windows = windows_at(cursor, count) if count else None
                if windows is None:
                    real = len(self._streams_of[lane])
                    return (
                        {name: part[:real] for name, part in own.items()},
                        np.concatenate(all_losses),
                        np.sum(all_sums, 0),
                    )
                position = np.array([cursor, self._streams_of[lane][0], lane, lead], np.int64)
                own, losses, sums = self._call(position, own, flat(self._share(windows, lane)))
                cursor += count
                all_losses.append(losses)
                all_sums.append(sums.astype(np.float64))
                if should_meet() or not np.isfinite(losses).all():
                    with lock:
                        goal = furthest

        states, losses, sums = zip(*_concurrently(run_lane, lanes), strict=True)
        self.manager.scatter({name: np.concatenate([each[name] for each in states]) for name in state})
        self.manager.cursor = goal
        if self._updater:
            self._updater.meet(goal + lead)
        return Outcome(np.mean(losses, axis=0), np.sum(sums, axis=0))

    def _call(self, *arguments: Any) -> Any:
        tensors = tf.nest.map_structure(tf.constant, arguments)
        with _scheduling:
            result = self._coordinator.schedule(self.function, tensors)
        return result.fetch()


def _concurrently(function: Callable[[int], Any], count: int) -> list[Any]:
    """`function` of each index. Its threads are daemons, because one that waits on a lost peer never returns."""
    futures: list[Future[Any]] = [Future() for _ in range(count)]

    def run(index: int) -> None:
        try:
            futures[index].set_result(function(index))
        except BaseException as error:
            futures[index].set_exception(error)

    for index in range(count):
        threading.Thread(target=run, args=(index,), daemon=True).start()
    wait(futures)
    # One lane's error cancels the closures of the others, which then report only that.
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, tf.errors.CancelledError))
    return [future.result() for future in futures]


class AsynchronousLoop(Loop):
    """`lanes` is by default one per worker."""

    def __init__(
        self,
        step: PureStep,
        objective: Objective,
        strategy: tf.distribute.Strategy,
        streams: Streams,
        training: bool,
        lanes: int | None = None,
    ) -> None:
        self._step, self._objective, self._strategy, self._streams = step, objective, strategy, streams
        self._workers = keras_internals.worker_count(strategy)
        if training and lanes is not None and lanes > streams.batch_size:
            raise InputError(f"{lanes} lanes need as many streams, and the batch size is {streams.batch_size}.")
        self._trainer = _Lanes(
            step, objective, strategy, streams, min(lanes or self._workers, streams.batch_size), training
        )
        self._evaluators: dict[Any, _Lanes] = {}
        self.manager = self._trainer.manager

    def advance(self, most: int, should_stop: Callable[[], bool]) -> Outcome:
        meeting = time.monotonic() + _SECONDS_BETWEEN_MEETINGS
        return self._trainer.advance(self._streams, most, lambda: should_stop() or time.monotonic() > meeting)

    def evaluate(self, streams: Streams) -> np.ndarray:
        signature = tuple(specs_of(stacked_windows(streams, 0, 1)))
        if signature not in self._evaluators:
            lanes = min(self._workers, streams.batch_size)
            self._evaluators[signature] = _Lanes(
                self._step, self._objective, self._strategy, streams, lanes, training=False
            )
        evaluator = self._evaluators[signature]
        evaluator.manager.cursor = 0  # An epoch's first window resets the state.
        return evaluator.advance(streams, len(streams), lambda: False).sums
