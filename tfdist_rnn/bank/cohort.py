"""Trains and evaluates the members of one architecture, dealt out in groups to this process's devices.

Between calls every member's values are in the host's memory, so each call may group them anew.
"""

import collections
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.bank import layout
from tfdist_rnn.bank.feeding import Feed, feeds_for
from tfdist_rnn.bank.member import Member
from tfdist_rnn.bank.program import Program, Work
from tfdist_rnn.bank.template import Template, Values
from tfdist_rnn.bank.terms import SIDE_BY_SIDE, STACKED
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import Error
from tfdist_rnn.log import logger
from tfdist_rnn.training.fit_arguments import require_scorable
from tfdist_rnn.training.loop import STEPS_PER_CALL
from tfdist_rnn.training.steps import flat

Job = tuple[Member, Streams]


class Cohort:
    def __init__(
        self, template: Template, devices: Sequence[str], mode: str, group_size: int | None, pad: bool
    ) -> None:
        self.template, self._devices, self._group_size, self._pad = template, devices, group_size, pad
        self._forced = mode != "auto"
        self.choice = layout.choose(template, mode, devices[0])
        self._feeds: dict[Streams, Feed] = {}
        self._widths: dict[tuple[Feed, bool], layout.Widths] = {}
        self._programs: dict[tuple[Feed, bool, int | None], Program] = {}

    def expect(self, name: str, streams: Sequence[Streams]) -> None:
        """Streams that may share calls, such as all the members' training data."""
        new = [each for each in streams if each not in self._feeds]
        for kind in {(each._spans_windows, each._has_padded_sequences): each for each in new}.values():
            require_scorable(self.template.step, name, kind)
        self._feeds |= feeds_for(new, self._pad)

    def train(self, members: Sequence[Member], should_stop: Callable[[], bool]) -> list[float]:
        """Advances each member by a few steps. Returns the mean loss of each."""
        losses = []
        jobs = [(member, member.plan.streams) for member in sorted(members, key=lambda each: each.steps_wanted)]
        for group, outcomes in self._dealt(jobs, self._train_group, True, should_stop):
            for (member, _), (values, records, finite) in zip(group, outcomes, strict=True):
                member.trained(values, records, finite)
                losses.append(float(records[:, 0].mean()))
        return losses

    def evaluate(self, jobs: Sequence[Job]) -> Iterator[tuple[Member, dict[str, float]]]:
        """Each member's loss and metrics over one epoch of the streams beside it, from a state of their own."""
        for group, sums in self._dealt(sorted(jobs, key=lambda job: len(job[1])), self._evaluate_group, False):
            for (member, _), own in zip(group, sums, strict=True):
                yield member, self.template.objective.results(own)

    # Dealing

    def _dealt(
        self, jobs: Sequence[Job], run: Callable[..., Any], training: bool, should_stop: Callable[[], bool] = bool
    ) -> Iterator[tuple[list[Job], Any]]:
        """Calls `run` on groups of the jobs, one on each device at a time. A group that does not fit is halved."""
        by_feed = collections.defaultdict(list)
        for job in jobs:
            by_feed[self._feeds[job[1]]].append(job)
        with ThreadPoolExecutor(len(self._devices)) as threads:
            for feed, waiting in by_feed.items():
                widths, width = self._widths_for(feed, training), None
                while waiting and not should_stop():
                    width = width or self._width(
                        widths, len(waiting), STEPS_PER_CALL if training else len(waiting[-1][1])
                    )
                    program = self._program(feed, waiting[0], width, training)
                    groups = [waiting[start : start + width] for start in range(0, len(waiting), width)]
                    groups, waiting = groups[: len(self._devices)], waiting[width * len(self._devices) :]
                    calls = [
                        threads.submit(run, functools.partial(_call, program, device), feed, group)
                        for device, group in zip(self._devices, groups, strict=False)
                    ]
                    for group, call in zip(groups, calls, strict=True):
                        if len(group) > 1 and isinstance(call.exception(), tf.errors.ResourceExhaustedError):
                            widths.largest, width, waiting = min(widths.largest, len(group) // 2), None, group + waiting
                            logger.warning("Out of memory, so members now run in groups of %d.", widths.largest)
                        else:
                            yield group, call.result()

    def _width(self, widths: layout.Widths, members: int, steps: int) -> int:
        return widths.choose(members, steps) if self.choice.mode == STACKED else widths.even(members)

    def _widths_for(self, feed: Feed, training: bool) -> layout.Widths:
        if (feed, training) not in self._widths:
            positions = feed.rows * feed.window
            largest = self._group_size or layout.largest_group(self.template, positions, self._devices[0])
            flops = (6 if training else 2) * positions * self.template.model.count_params()
            self._widths[feed, training] = layout.Widths(largest, len(self._devices), flops)
        return self._widths[feed, training]

    def _program(self, feed: Feed, job: Job, width: int, training: bool) -> Program:
        key = feed, training, width if self.choice.mode == STACKED else None
        if key not in self._programs:
            member, streams = job
            state = self.template.zero_state(streams.batch_size)
            example = _work(member, feed, streams, state, 0, 1, 1, training)
            try:
                with tf.device(self._devices[0]):
                    self._programs[key] = Program(self.template, example, key[2], training)
            except (NotImplementedError, ValueError) as error:
                if key[2] is None or isinstance(error, Error):
                    raise
                self._give_up_stacking(error)
                return self._program(feed, job, width, training)
        return self._programs[key]

    def _give_up_stacking(self, error: Exception) -> None:
        reason = "the model, its loss or its optimizer has an operation with no stacked form"
        logger.debug("Stacking failed: %s", error)
        if self._forced:
            raise layout.cannot_stack(reason) from error
        self.choice = layout.Choice(SIDE_BY_SIDE, reason)
        logger.info("The members run side by side after all, because %s", reason)

    # One group, in its device's thread

    def _train_group(self, call: Callable[..., Any], feed: Feed, group: list[Job]) -> list[Any]:
        wanted = [min(member.steps_wanted, STEPS_PER_CALL) for member, _ in group]
        count = statistics.median_high(wanted)  # A member that must pause sooner idles for the rest of the call.
        works = [
            _work(member, feed, streams, member.values.state, member.ledger.step, min(steps, count), count, True)
            for (member, streams), steps in zip(group, wanted, strict=True)
        ]
        values, records = call(works)
        parts = [*values.weights.values(), *values.optimizer.values()]
        finite = np.all([np.isfinite(part).reshape(len(part), -1).all(axis=1) for part in parts], axis=0)
        return [
            (_row(values, index, streams.batch_size), records[index, : work.steps], bool(finite[index]))
            for index, ((_, streams), work) in enumerate(zip(group, works, strict=True))
        ]

    def _evaluate_group(self, call: Callable[..., Any], feed: Feed, group: list[Job]) -> np.ndarray:
        lengths = np.array([len(streams) for _, streams in group])
        states = [self.template.zero_state(feed.rows)] * len(group)
        sums = np.zeros((len(group), self.template.objective.size))
        for cursor in range(0, lengths.max(), STEPS_PER_CALL):
            count = min(STEPS_PER_CALL, lengths.max() - cursor)
            steps = np.clip(lengths - cursor, 0, count)
            works = [
                _work(member, feed, streams, state, cursor, own, count, False)
                for (member, streams), state, own in zip(group, states, steps, strict=True)
            ]
            values, records = call(works)
            states = [_row(values, index, feed.rows).state for index in range(len(group))]
            taken = np.arange(count) < steps[:, None]
            sums += np.where(taken[..., None], records[: len(group), :, 1:], 0).sum(axis=1, dtype=np.float64)
        return sums


def _work(
    member: Member, feed: Feed, streams: Streams, state: Any, cursor: int, steps: int, count: int, training: bool
) -> Work:
    return Work(
        values=member.values._replace(state=feed.padded_state(state)),
        constants=member.constants,
        seed=np.int64(member.seat.seed % 2**32),
        cursor=np.int64(cursor),
        steps=np.int32(steps),
        windows=feed.windows(streams, cursor, count),
        rates=np.array([member.rate_at(cursor + offset) if training else 0 for offset in range(count)], np.float32),
    )


def _call(program: Program, device: str, works: list[Work]) -> tuple[Values, np.ndarray]:
    """Empty places hold a copy of the first member, whose results there are ignored."""
    parts = [flat(work) for work in works]
    parts += parts[:1] * ((program.width or len(works)) - len(works))
    with tf.device(device):
        return program([np.stack(column) for column in zip(*parts, strict=True)])


def _row(values: Values, index: int, streams: int) -> Values:
    weights, slots, state = ({name: part[index] for name, part in each.items()} for each in values)
    return Values(weights, slots, {name: part[:streams] for name, part in state.items()})
