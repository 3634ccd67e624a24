"""`CudnnLSTM` and `CudnnGRU`. `weights.canonical` has their equations, and `Recurrent` their shared arguments."""

from typing import Any

import keras

from tfdist_rnn.errors import require_count
from tfdist_rnn.layers.recurrent import Recurrent
from tfdist_rnn.weights.canonical import Cell


@keras.saving.register_keras_serializable(package="tfdist_rnn")
class CudnnLSTM(Recurrent):
    """`keras.layers.LSTM` for `tf.distribute`: cuDNN on a GPU, a compiled kernel on a CPU, and no fixed batch size.

    It adds `num_layers`, `bidirectional`, `time_major` and `kernel`. With `proj_size`, as in PyTorch, each output is
    projected to that width.
    """

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        *,
        unit_forget_bias: bool = True,
        proj_size: int = 0,
        **kwargs: Any,
    ) -> None:
        cell = Cell("lstm", require_count("units", units), proj_size=require_count("proj_size", proj_size, minimum=0))
        super().__init__(cell, activation, recurrent_activation, use_bias, **kwargs)
        self.unit_forget_bias = unit_forget_bias
        self.proj_size = cell.proj_size

    def _initializer(self, prefix: str) -> Any:
        initializer = super()._initializer(prefix)
        if prefix != "bias" or not self.unit_forget_bias:
            return initializer

        def with_open_forget_gate(_: Any, dtype: str | None = None) -> Any:
            before, after = (initializer((gates * self.units,), dtype=dtype) for gates in (1, 2))
            return keras.ops.concatenate([before, keras.ops.ones((self.units,), dtype), after])

        return with_open_forget_gate

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"unit_forget_bias": self.unit_forget_bias, "proj_size": self.proj_size}


@keras.saving.register_keras_serializable(package="tfdist_rnn")
class CudnnGRU(Recurrent):
    """`keras.layers.GRU` for `tf.distribute`: cuDNN on a GPU, a compiled kernel on a CPU, and no fixed batch size.

    It adds `num_layers`, `bidirectional`, `time_major` and `kernel`.
    """

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        *,
        reset_after: bool = True,
        **kwargs: Any,
    ) -> None:
        cell = Cell("gru", require_count("units", units), reset_after=reset_after)
        super().__init__(cell, activation, recurrent_activation, use_bias, **kwargs)
        self.reset_after = reset_after

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"reset_after": self.reset_after}
