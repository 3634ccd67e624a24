"""Everything that `train` is told. The flags of the same names document the fields."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from tfdist_rnn import storage
from tfdist_rnn.tasks.series.table.options import TableOptions


@dataclass(frozen=True, kw_only=True)
class Settings:
    strategy: str
    replicas: int | None
    model_dir: str | None
    seed: int

    lanes: int | None
    partition_bytes: int
    startup_timeout: float | None
    peer_timeout: float | None

    task: str  # "text", "series" or "arrays"
    data: str | None
    valid_data: str | None
    test_data: str | None
    valid_fraction: float | None
    test_fraction: float | None
    encoding: str | None
    describe: bool
    batch_size: int | None
    eval_batch_size: int | None
    window: int | None
    carry_state: bool

    tokens: str
    max_vocabulary: int

    table: TableOptions
    horizon: int
    season: int | None

    mask_value: float | None
    y_per: str | None
    y_kind: str | None

    cell: str
    units: int
    num_layers: int
    bidirectional: bool
    dropout: float
    init_scale: float | None
    init_from: str | None
    kernel: str
    precision: str

    steps: int | None
    epochs: int | None
    optimizer: str
    learning_rate: float
    clip_norm: float
    accumulate_steps: int
    schedule: str
    warmup_steps: int
    decay_steps: int | None
    decay_after: int
    decay_rate: float

    log_every: int | None
    eval_every: int | None
    checkpoint_every: int
    keep_checkpoints: int
    sample_length: int
    plots: bool | None
    tensorboard: bool | None

    @property
    def run_dir(self) -> str:
        """`model_dir`, or its default."""
        stem = re.sub(r"[^\w-]+", "_", PurePath(self.data).name.split(".")[0]) if self.data else "demo"
        return storage.normalise(self.model_dir or f"runs/{stem or 'data'}")
