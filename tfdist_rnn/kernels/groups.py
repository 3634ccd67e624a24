"""How the fused kernel's work is cut into independent groups, which run concurrently.

One time step is too little work to share among cores. Rows are independent, and so are models.
"""

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator

import tensorflow as tf

_MIN_ROWS = 8
# Beyond this width a recurrent kernel leaves a core's own cache, and each group reads it from memory at every step.
_WIDE_UNITS = 512
_MIN_ROWS_WHEN_WIDE = 32
# One step of a group of models should stay in a core's own cache.
_MAX_STATE_VALUES = 8192
_MIN_MODELS = 8

_sharers = contextvars.ContextVar("sharers", default=1)


@contextlib.contextmanager
def cores_shared_by(count: int) -> Iterator[None]:
    """For tracing work of which that many copies will run at once."""
    token = _sharers.set(count)
    try:
        yield
    finally:
        _sharers.reset(token)


def row_groups(rows: int, units: int) -> list[int]:
    fewest = _MIN_ROWS_WHEN_WIDE if units > _WIDE_UNITS else _MIN_ROWS
    return _even_parts(rows, min(cores_per_replica() // _sharers.get(), rows // fewest))


def model_groups(models: int, rows: int, units: int) -> list[int]:
    cores = cores_per_replica()
    largest = max(_MAX_STATE_VALUES // (rows * units), _MIN_MODELS)
    return _even_parts(models, min(models, cores * math.ceil(models / largest / cores)))


def cores_per_replica() -> int:
    configured = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = int(configured or 0) or available or 1
    strategy = tf.distribute.get_strategy()
    # Replicas in other processes have cores of their own. A coordinator's workers have one replica on their CPU.
    is_local = tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.ParameterServerStrategy)
    return max(cores // (len(strategy.extended.worker_devices) if is_local else 1), 1)


def _even_parts(total: int, count: int) -> list[int]:
    count = max(count, 1)
    return [total // count + (part < total % count) for part in range(count)]
