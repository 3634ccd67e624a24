"""`create_strategy`: a `tf.distribute.Strategy` by name, on the devices that this host has."""

import contextlib

import tensorflow as tf

from tfdist_rnn.errors import InputError, require_choice, require_count

STRATEGIES = ("auto", "one_device", "mirrored")
MAX_CPU_REPLICAS = 256
_DEFAULT_CPU_REPLICAS = 2
# Logical devices can be made only once in a process. Idle ones cost nothing, and let a later strategy have more.
_SPARE_CPU_DEVICES = 8


def create_strategy(name: str = "auto", *, replicas: int | None = None) -> tf.distribute.Strategy:
    """Call it before anything else that runs TensorFlow, because devices are fixed at the first operation.

    Args:
        name: "one_device"; "mirrored", on GPUs where there are any and otherwise on logical CPU devices; or "auto",
            which is "mirrored" with several GPUs or several `replicas`.
        replicas: By default, one per GPU; without a GPU, 2 under "mirrored".
    """
    require_choice("strategy", name, STRATEGIES)
    if replicas is not None:
        replicas = require_count("replicas", replicas)
    if name == "one_device" and replicas not in (None, 1):
        raise InputError(f'The "one_device" strategy has 1 replica, not {replicas}. Use "mirrored".')
    on_gpus = bool(tf.config.get_visible_devices("GPU"))
    if not on_gpus:
        reserve_cpu_devices(max(replicas or 0, _SPARE_CPU_DEVICES))
    if name == "mirrored" and not on_gpus:
        replicas = replicas or _DEFAULT_CPU_REPLICAS
    devices = local_devices(1 if name == "one_device" else replicas)
    if name != "mirrored" and len(devices) == 1:
        return tf.distribute.OneDeviceStrategy(devices[0])
    # On CPUs the default collectives gain nothing, and two strategies that use them break each other.
    return tf.distribute.MirroredStrategy(devices, None if on_gpus else tf.distribute.ReductionToOneDevice())


def replica_devices(strategy: tf.distribute.Strategy) -> list[str]:
    """The devices of this process's replicas. Without a strategy there is one, placed by TensorFlow."""
    try:
        return list(strategy.extended.worker_devices)
    except RuntimeError:
        return [""]


def reserve_cpu_devices(count: int) -> None:
    """Splits the CPU into logical devices, unless that is done or no longer possible."""
    if count > MAX_CPU_REPLICAS:
        raise InputError(f"At most {MAX_CPU_REPLICAS} replicas can share a CPU, not {count}.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or []) < count:
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)


def local_devices(replicas: int | None) -> list[str]:
    """The devices for that many replicas; by default every GPU, or one CPU. Never fewer than asked for."""
    gpus = [device.name for device in tf.config.list_logical_devices("GPU")]
    if gpus:
        if (replicas or 0) > len(gpus):
            raise InputError(
                f"{replicas} replicas need {replicas} GPUs, and {len(gpus)} are visible. Use fewer replicas, or set "
                "CUDA_VISIBLE_DEVICES=-1 to run them on the CPU."
            )
        return gpus[:replicas]
    cpus = [device.name for device in tf.config.list_logical_devices("CPU")]
    if (replicas or 0) > len(cpus):
        raise InputError(
            f"{replicas} replicas need {replicas} logical CPU devices, but TensorFlow has already started with "
            f"{len(cpus)}. Call create_strategy before building a model or running any TensorFlow operation."
        )
    return cpus[: replicas or 1]
