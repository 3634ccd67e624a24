"""The two strategies that span processes, set up from a checked cluster."""

import contextlib
import inspect
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context as eager_context

from tfdist_rnn.cluster import lifecycle, server
from tfdist_rnn.cluster.membership import Deadlines, Membership
from tfdist_rnn.cluster.watchdog import exit_now
from tfdist_rnn.errors import InputError

# TensorFlow's own deadlines come after ours, whose messages name the task.
_LATER_THAN_OURS = 10.0
_PARTITIONED = {keras.layers.Embedding: "embeddings", keras.layers.Dense: "kernel"}


def _resolver(membership: Membership, gpus: int = 0) -> tf.distribute.cluster_resolver.ClusterResolver:
    cluster = tf.train.ClusterSpec(membership.cluster.tf_config(membership.task)["cluster"])
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster,
        task_type=membership.task.role,
        task_id=membership.task.number,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )


def _require_fresh_runtime() -> None:
    if eager_context.context()._initialized:
        raise InputError(
            "A cluster must be joined before TensorFlow starts. Call create_strategy once, before building a model "
            "or running any TensorFlow operation."
        )


def multi_worker(membership: Membership, deadlines: Deadlines, replicas: int | None) -> tf.distribute.Strategy:
    """`replicas` is per worker. On CPUs, that many logical devices must have been reserved."""
    _require_fresh_runtime()
    gpus = len(tf.config.get_visible_devices("GPU"))
    if gpus and (replicas or 0) > gpus:
        raise InputError(f"{replicas} replicas per worker need as many GPUs, and {membership.task} sees {gpus}.")
    cluster = membership.cluster
    watchdog = lifecycle.join(membership, deadlines).watchdog
    assert watchdog is not None
    eager_context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{cluster.leader.role}/replica:0/task:0",
        cluster_register_timeout_in_ms=round((deadlines.startup + _LATER_THAN_OURS) * 1000),
        heartbeat_timeout_in_ms=round((deadlines.peer + _LATER_THAN_OURS) * 1000),
        coordinated_jobs=[
            eager_context.coordination_config_pb2.CoordinatedJob(name=role, num_tasks=len(addresses))
            for role, addresses in cluster.by_role().items()
            if role != "evaluator"
        ],
    )

    def logical_cpus(_: Any, resolver: Any, worker: str) -> tuple[tuple[str, ...], str]:
        return tuple(f"{worker}/device:CPU:{index}" for index in range(replicas or 1)), "CPU"

    # Without GPUs, TensorFlow offers no way to ask for more than one replica per worker.
    devices = mock.patch.object(CollectiveAllReduceExtended, "_initialize_local_devices", logical_cpus)
    with watchdog.connecting(), contextlib.nullcontext() if gpus else devices:
        return tf.distribute.MultiWorkerMirroredStrategy(_resolver(membership, gpus and (replicas or gpus)))


def parameter_server(membership: Membership, deadlines: Deadlines, partition_bytes: int) -> tf.distribute.Strategy:
    """Returns in the coordinator. Every other task serves until the job ends, and exits."""
    if membership.task.role != "worker":
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    task = lifecycle.join(membership, deadlines)
    assert task.watchdog is not None
    if membership.only_serves:
        exit_now(server.serve(membership, deadlines, task.watchdog))
    task.watchdog.everyone_is_up.wait()
    servers = len(membership.cluster.tasks("ps"))
    return tf.distribute.ParameterServerStrategy(_resolver(membership), KernelPartitioner(servers, partition_bytes))


class KernelPartitioner(tf.distribute.experimental.partitioners.Partitioner):
    """Cuts embedding and dense kernels into parts of at least `min_bytes`, one per server at most. 0 cuts nothing."""

    def __init__(self, servers: int, min_bytes: int) -> None:
        self._servers, self._min_bytes = servers, min_bytes

    def __call__(self, shape: tf.TensorShape, dtype: tf.DType, axis: int = 0) -> list[int]:
        parts = 1
        if self._min_bytes and _creating_a_partitionable_kernel():
            parts = max(1, min(self._servers, shape.num_elements() * tf.as_dtype(dtype).size // self._min_bytes))
        return [parts] + [1] * (shape.rank - 1)


def _creating_a_partitionable_kernel() -> bool:
    """A partitioner is told only a shape, and recurrent layers have a "kernel" too, so the call stack must tell."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not keras.Layer.add_weight.__code__:
        frame = frame.f_back
    if frame is None:
        return False
    arguments = frame.f_locals
    # A constraint may act across rows, and so needs the whole kernel.
    return _PARTITIONED.get(type(arguments["self"])) == (arguments["name"] or "") and arguments["constraint"] is None
