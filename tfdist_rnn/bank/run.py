"""One call of `ModelBank.fit`, for the members of this process: builds them, and trains them round by round."""

import collections
import math
import statistics
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfdist_rnn.bank import architecture
from tfdist_rnn.bank.architecture import Builder, Start
from tfdist_rnn.bank.cohort import Cohort
from tfdist_rnn.bank.member import Member, MemberResult, Seat
from tfdist_rnn.bank.template import Template
from tfdist_rnn.bank.terms import DIVERGED, STACKED
from tfdist_rnn.checkpoint.handler import _config_of
from tfdist_rnn.errors import InputError, Interrupted
from tfdist_rnn.log import logger
from tfdist_rnn.training import inspection
from tfdist_rnn.training.agreement import Agreement
from tfdist_rnn.training.fit_arguments import Plan
from tfdist_rnn.training.progress import Progress
from tfdist_rnn.training.signals import STOP_SIGNALS, StopRequests

# Members whose weights and slots together pass this wait for the earlier ones to end.
_RESIDENT_BYTES = 2**31


@dataclass(frozen=True, kw_only=True)
class Options:
    """`ModelBank` describes them."""

    devices: Sequence[str]
    mode: str
    group_size: int | None
    pad: bool
    patience: int | None
    verbose: bool


class _Design(NamedTuple):
    """What one build function makes."""

    cohort: Cohort
    config: dict[str, Any] | None


class Designs:
    """Which cohort each build function belongs to. It outlives a `fit`, and with it the cohorts' traced steps."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.cohorts: dict[Hashable, Cohort] = {}
        self.of: dict[Builder, _Design] = {}
        self.without_weights: dict[str, Start] = {}  # By member. With a checkpoint, it spares building again.

    def build(self, seat: Seat, plan: Plan) -> Start:
        options, example = self._options, plan.streams.window_at(0)
        if example.counted is None:
            raise InputError("streams has no targets. Give `y` when you make the Streams.")
        model = architecture.build_model(seat.build, seat.seed, example)
        start = architecture.start_of(model, seat.rate)
        self.without_weights[seat.name] = start._replace(weights=[])
        if seat.build not in self.of:
            model = architecture.with_our_layers(model)
            config = _config_of(model)
            signature = architecture.signature(model, config)
            if signature not in self.cohorts:
                template = Template(model, example)
                self.cohorts[signature] = Cohort(
                    template, options.devices, options.mode, options.group_size, options.pad
                )
            self.of[seat.build] = _Design(self.cohorts[signature], config)
        return start


class BankRun:
    def __init__(
        self, plans: Sequence[tuple[Seat, Plan]], designs: Designs, options: Options, agreement: Agreement
    ) -> None:
        self._plans, self._designs, self._options, self._agreement = plans, designs, options, agreement
        self._starts: dict[str, Start] = {}
        self._resident: list[Member] = []
        self._results: list[MemberResult] = []

    def __call__(self) -> list[MemberResult]:
        """Workers meet after each round, only to stop together."""
        with StopRequests() as self._signals:
            rounds = self._rounds()
            while True:
                busy = next(rounds, False)
                busy, *raised = self._agreement.agree(
                    [busy, *(each in self._signals.received for each in STOP_SIGNALS)]
                )
                if any(raised):
                    rounds.close()
                    raise self._stopped(STOP_SIGNALS[raised.index(True)])
                if not busy:
                    return self._results

    def _stopped(self, signal: int) -> Interrupted:
        for member in self._resident:
            member.save()
        self._agreement.agree([False])  # No worker leaves before all have saved.
        stop = Interrupted(signal, max((member.ledger.step for member in self._resident), default=0))
        saves = any(seat.archive.model_dir for seat, _ in self._plans)
        self._say("Stopped by %s%s.", stop.signal.name, " and saved. Run the same command to go on" * saves)
        return stop

    def _rounds(self) -> Generator[bool, None, None]:
        by_cohort = collections.defaultdict(list)
        kept_bytes = 0
        for seat, plan in self._plans:
            if seat.build not in self._designs.of:
                start = self._designs.build(seat, plan)
                kept_bytes += sum(weight.nbytes for weight in start.weights)
                if kept_bytes < _RESIDENT_BYTES:
                    self._starts[seat.name] = start
            by_cohort[self._designs.of[seat.build].cohort].append((seat, plan))
            yield from self._pause_for_a_signal()
        for cohort, plans in by_cohort.items():
            self._introduce(cohort, [plan for _, plan in plans], again=cohort is not next(iter(by_cohort)))
            size = max(_RESIDENT_BYTES // max(cohort.template.bytes, 1), len(self._options.devices))
            for first in range(0, len(plans), size):
                self._resident = []
                for seat, plan in plans[first : first + size]:
                    self._resident.append(self._admit(cohort, seat, plan))
                    yield from self._pause_for_a_signal()
                yield from self._train(cohort, self._resident)

    def _pause_for_a_signal(self) -> Iterator[bool]:
        if self._signals.received:
            yield True

    def _introduce(self, cohort: Cohort, plans: list[Plan], again: bool) -> None:
        for split in ("streams", "validation_data", "test_data"):
            cohort.expect(split, [streams for plan in plans if (streams := getattr(plan, split))])
        model, (mode, reason) = cohort.template.model, cohort.choice
        who = f"{len(plans)} member(s) of {'another architecture, with ' * again}{model.count_params():,} parameters"
        self._say("%s: %s, because %s", who, mode.replace("_", " "), reason)
        if mode != STACKED:
            inspection.check_kernels(
                cohort.template.step, self._options.devices[0], self._options.verbose and not again
            )

    def _admit(self, cohort: Cohort, seat: Seat, plan: Plan) -> Member:
        designs = self._designs
        with seat.archive.held():
            checkpoint = seat.archive.latest()
            start = self._starts.pop(seat.name, None)
            if start is None and checkpoint and seat.name in designs.without_weights:
                start = designs.without_weights[seat.name]._replace(weights=cohort.template.placeholder_weights)
            start, config = start or designs.build(seat, plan), designs.of[seat.build].config
            return Member(seat, plan, self._options.patience, cohort.template, start, config, checkpoint)

    def _train(self, cohort: Cohort, members: list[Member]) -> Iterator[bool]:
        """The progress shown is the mean over the members. One that has ended counts as being at its last step."""

        def position() -> int:
            steps = (
                each.plan.last_step if each.status else min(each.ledger.step, each.plan.last_step) for each in members
            )
            return sum(steps) // len(members)

        plan, shown = members[0].plan, position()
        if any(member.ledger.step for member in members):
            self._say("Resuming %d member(s) from their checkpoints", sum(each.ledger.step > 0 for each in members))
        last = sum(member.plan.last_step for member in members) // len(members)
        items = sum(member.plan.streams.batch_size * member.plan.streams.window for member in members)
        with Progress(shown, last, items, self._options.verbose) as progress:
            while active := [member for member in members if member.status is None]:
                losses = self._round(cohort, active)
                if losses:
                    step, loss = position(), statistics.median(losses)
                    progress.advanced(step, loss)
                    if step == last or (plan.log_every and step // plan.log_every > shown // plan.log_every):
                        progress.show({"step": step, "split": "train", f"median loss of {len(losses)}:": loss})
                        shown = step
                yield True
        tests = [(each, each.plan.test_data) for each in members if each.plan.test_data and each.status != DIVERGED]
        for member, results in cohort.evaluate(tests):
            member.ledger.report("test", results)
        self._results += [member.result() for member in members]

    def _round(self, cohort: Cohort, active: list[Member]) -> list[float]:
        """Returns the finite ones among the members' mean losses."""
        losses = cohort.train([each for each in active if each.steps_wanted], lambda: bool(self._signals.received))
        due = [
            (each, each.plan.validation_data) for each in active if each.plan.validation_data and each.needs_validation
        ]
        for member, results in cohort.evaluate(due):
            member.validated(results)
        for member in active:
            member.conclude()
            if member.status == DIVERGED:
                name, step = member.seat.name, member.ledger.step
                logger.warning("Member %r has diverged, and stays at step %d: %s.", name, step, member.note)
        return list(filter(math.isfinite, losses))

    def _say(self, message: str, *values: object) -> None:
        if self._options.verbose:
            logger.info(message, *values)
