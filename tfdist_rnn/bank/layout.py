"""How an architecture's members are laid out on the devices: stacked or side by side, and how many to a call."""

import math
from typing import NamedTuple

import keras
import tensorflow as tf

from tfdist_rnn.bank import stacking
from tfdist_rnn.bank.template import Template
from tfdist_rnn.bank.terms import SIDE_BY_SIDE, STACKED
from tfdist_rnn.errors import InputError
from tfdist_rnn.layers.recurrent import spec_of

_MAX_STACKED_UNITS = 256
_MAX_STACKED_STATE = 4096  # Rows times units. Beyond it, one member's time step is work enough for a core.
_GROUP_BYTES = 2**30
_MAX_CPU_GROUP, _MAX_GPU_GROUP = 64, 1024
_VALUES_PER_UNIT = 16  # That a recurrent layer holds for each row and time step, from its forward to its backward pass.
_FLOPS_PER_TRACE = 5e10  # What a CPU could have computed while it traces and compiles a step.
_FLOPS_PER_SLOT = 5e6  # The least that a member's step costs, however small its model.


class Choice(NamedTuple):
    mode: str
    reason: str


def choose(template: Template, requested: str, device: str) -> Choice:
    obstacle = stacking.obstacle(template.step)
    if requested == STACKED and obstacle:
        raise cannot_stack(obstacle)
    if requested != "auto":
        return Choice(requested, "it was asked for")
    if obstacle:
        return Choice(SIDE_BY_SIDE, obstacle)
    for path, layer in template.step.recurrent.items():
        with tf.device(device):
            if layer.kernel_choice().name == "cudnn":
                return Choice(SIDE_BY_SIDE, f"{path} runs on cuDNN, which takes one model at a time")
        if layer.units > _MAX_STACKED_UNITS:
            return Choice(SIDE_BY_SIDE, f"{path} has over {_MAX_STACKED_UNITS} units, enough to fill a device alone")
        if layer.units * len(template.example.mask) > _MAX_STACKED_STATE and "GPU" not in device:
            return Choice(SIDE_BY_SIDE, f"{path} has enough rows and units to fill a core alone")
    return Choice(STACKED, "narrow layers are faster as batched products")


def cannot_stack(reason: str) -> InputError:
    return InputError(f"The members cannot be stacked: {reason}. Use the mode auto or {SIDE_BY_SIDE}.")


def largest_group(template: Template, positions: int, device: str) -> int:
    """By an estimate of the memory that a member's step takes over `positions` rows times time steps."""
    widths = [
        _VALUES_PER_UNIT * layer.units * len(spec_of(layer).suffixes) for layer in template.step.recurrent.values()
    ] + [4 * layer.units for layer in template.step.layers.values() if isinstance(layer, keras.layers.Dense)]
    member_bytes = 4 * positions * sum(widths) + 4 * template.bytes
    return max(1, min(_GROUP_BYTES // max(member_bytes, 1), _MAX_GPU_GROUP if "GPU" in device else _MAX_CPU_GROUP))


class GroupWidths:
    """A stacked step is traced for a fixed number of members, and computes filler for those that have stopped.

    It is traced again for fewer once the filler has wasted as much arithmetic as a trace takes. The rule counts
    operations and never reads a clock, so the same run always has the same groups.
    """

    def __init__(self, largest: int, devices: int, flops_per_step: float) -> None:
        self.largest, self._devices = largest, devices
        self._slots_per_trace = _FLOPS_PER_TRACE / max(flops_per_step, _FLOPS_PER_SLOT)
        self._traced: list[int] = []
        self._wasted = 0

    def even(self, members: int) -> int:
        """The width of as few equal groups as keep every device busy."""
        turns = math.ceil(members / (self.largest * self._devices))
        return math.ceil(members / (turns * self._devices))

    def choose(self, members: int, steps: int) -> int:
        def slots(width: int) -> int:
            """On the busiest device. A call itself counts as one."""
            return math.ceil(members / (width * self._devices)) * (width + 1)

        ideal = self.even(members)
        nearest = min((width for width in self._traced if width <= self.largest), key=slots, default=None)
        if nearest is not None:
            self._wasted += max(slots(nearest) - slots(ideal), 0) * steps
            if self._wasted < self._slots_per_trace:
                return nearest
        self._wasted = 0
        self._traced.append(ideal)
        return ideal
