"""A block of live batches in a traced function: its rows dealt to the replicas, and their results joined."""

from typing import Any

import tensorflow as tf

from tfdist_rnn.data.live.feed import Batch
from tfdist_rnn.errors import InputError
from tfdist_rnn.nested import Nested, flat, map_present, unflat
from tfdist_rnn.shapes import dimension
from tfdist_rnn.state.pure_step import ModelState
from tfdist_rnn.training.rows.replica_rows import Count, ReplicaRows, even_share, replica_number
from tfdist_rnn.training.step.keras_step import KerasStep
from tfdist_rnn.training.step.steps import at_every_step, several_steps

_in_replica = tf.autograph.experimental.do_not_convert


class BlockSteps:
    """The replicas get runs of rows that differ by at most one, so only a replica with none needs a filler row.

    Args:
        batches: As in a `Block`, of tensors.
        replica_rows: Likewise.
        first_row: The place in the global batch of these rows, which in a lane are only some of them.
        share: The part of the global batch that they are.
    """

    def __init__(
        self,
        work: KerasStep,
        strategy: tf.distribute.Strategy,
        batches: list[Batch],
        replica_rows: tf.Tensor | None,
        first_row: tf.Tensor,
        share: tf.Tensor,
    ) -> None:
        self._work, self._strategy, self._replica_rows = work, strategy, replica_rows
        self._first_row, self._share, self._like = first_row, share, batches[0]
        self._replicas = strategy.num_replicas_in_sync
        with tf.device("CPU:0"):
            self._count = tf.shape(flat(batches)[0])[0]
        if replica_rows is None:
            self._size = dimension(flat(batches)[0], 1)
            self._parts = self._dealt(flat(batches), axis=1)
        else:
            self._size = tf.reduce_sum(replica_rows)
            self._parts = self._for_each_replica(lambda replica: flat(batches[replica % len(batches)]))

    def advance(
        self, state: ModelState, cursor: tf.Tensor, earlier: tf.Tensor
    ) -> tuple[ModelState, tf.Tensor, tf.Tensor]:
        """Returns the state of all rows, and the fields of an `Outcome`."""
        state, losses, sums = several_steps(
            self._strategy,
            self._replica_step,
            self._work,
            list(self._work.updaters.values()),
            state=self._dealt_state(state),
            inputs=(self._parts, *(at_every_step(each, self._count) for each in (self._first_row, self._share))),
            count=self._count,
            cursor=cursor,
            earlier=earlier,
        )
        return self._joined_state(state), losses, sums

    def predict(self, state: ModelState, earlier: tf.Tensor) -> tuple[ModelState, Nested]:
        """For a block of one step."""

        @_in_replica
        def run(own: ModelState, parts: list[tf.Tensor]) -> tuple[ModelState, Nested]:
            own, outputs, _ = self._replica_step(
                own, ([each[0] for each in parts], self._first_row, self._share), None, earlier
            )
            rows = self._rows(dimension(parts[0], 1))
            return own, map_present(lambda each: _without_filler(each, rows), outputs)

        state, outputs = self._strategy.run(run, (self._dealt_state(state), self._parts))
        return self._joined_state(state), map_present(self._joined, outputs)

    def _replica_step(
        self, state: ModelState, inputs: Nested, cursor: tf.Tensor | None, earlier: tf.Tensor
    ) -> tuple[ModelState, Any, tf.Tensor]:
        parts, first_row, share = inputs
        rows = self._rows(dimension(parts[0], 0))
        streams = first_row + tf.cast(rows.offset + tf.range(rows.held), tf.int64)
        batch = unflat(parts, self._like)
        return self._work(state, batch, rows, cursor, earlier, share=share, streams=streams)

    def _extent(self, replica: int) -> tuple[Count, Count]:
        if self._replica_rows is None:
            return even_share(self._size, self._replicas, replica)
        return tf.reduce_sum(self._replica_rows[:replica]), self._replica_rows[replica]

    def _rows(self, held: Count) -> ReplicaRows:
        replica = replica_number()
        offset, count = self._extent(replica)
        return ReplicaRows(
            replica=replica,
            replicas=self._replicas,
            offset=offset,
            count=count,
            held=held,
            size=self._size,
            fraction=tf.constant(1.0) if self._replicas == 1 else tf.cast(count / self._size, tf.float32),
            averages=self._work.is_own,
        )

    def _for_each_replica(self, make: Any) -> Any:
        def on_the_host(replica: tf.distribute.experimental.ValueContext) -> Any:
            with tf.device("CPU:0"):
                return make(replica.replica_id_in_sync_group)

        if self._replicas == 1:
            return make(0)
        return self._strategy.experimental_distribute_values_from_function(on_the_host)

    def _dealt(self, parts: list[tf.Tensor], axis: int) -> Any:
        def own(replica: int) -> list[tf.Tensor]:
            offset, count = self._extent(replica)
            smaller, larger = (min, max) if isinstance(count, int) else (tf.minimum, tf.maximum)
            start = smaller(offset, self._size - 1)
            return [part[(slice(None),) * axis + (slice(start, start + larger(count, 1)),)] for part in parts]

        return parts if self._replicas == 1 or not parts else self._for_each_replica(own)

    def _dealt_state(self, state: ModelState) -> Any:
        dealt = unflat(self._dealt(flat(state), axis=0), state)
        if self._replica_rows is None or not state:
            return dealt

        @_in_replica
        def as_long_as_the_batch(own: ModelState, parts: list[tf.Tensor]) -> ModelState:  # Which may be all filler.
            return map_present(lambda each: tf.gather(each, tf.range(dimension(parts[0], 1)) % dimension(each, 0)), own)

        return self._strategy.run(as_long_as_the_batch, (dealt, self._parts))

    def _joined_state(self, state: Any) -> ModelState:
        if self._replicas == 1 or not state:
            return state

        @_in_replica
        def gather(own: ModelState) -> ModelState:
            return map_present(lambda part: self._rows(dimension(part, 0)).gather(part), own)

        return self._strategy.experimental_local_results(self._strategy.run(gather, (state,)))[0]

    def _joined(self, output: Any) -> tf.Tensor:
        local = self._strategy.experimental_local_results(output)
        if len(local) == self._replicas:
            return tf.concat(local, 0) if len(local) > 1 else local[0]
        if local[0].dtype == tf.string or not isinstance(local[0], tf.Tensor):
            raise InputError("Workers cannot exchange predictions that are strings or ragged. Return dense numbers.")
        carrier = tf.float64 if local[0].dtype == tf.float64 else tf.float32 if local[0].dtype.is_floating else tf.int64
        cast = self._strategy.run(_in_replica(lambda part: tf.cast(part, carrier)), (output,))
        return tf.cast(self._strategy.gather(cast, 0), local[0].dtype)


def _without_filler(output: Any, rows: ReplicaRows) -> Any:
    if rows.replicas == 1:
        return output
    if output.shape.rank == 0:
        raise InputError("predict joins outputs along their first axis, and one of the model's is a single number.")
    return output if isinstance(rows.count, int) and rows.count else output[: tf.sign(rows.count) * tf.int32.max]
