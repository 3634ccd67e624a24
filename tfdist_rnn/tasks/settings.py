"""Everything that `train` is told. The flags of the same names document the fields."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from tfdist_rnn import storage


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

    data: str | None
    valid_data: str | None
    test_data: str | None
    valid_fraction: float
    encoding: str | None
    tokens: str
    max_vocabulary: int
    batch_size: int
    eval_batch_size: int | None
    window: int
    carry_state: bool

    cell: str
    units: int
    num_layers: int
    dropout: float
    kernel: str
    precision: str

    steps: int | None
    epochs: int | None
    optimizer: str
    learning_rate: float
    clip_norm: float
    schedule: str
    warmup_steps: int
    decay_steps: int | None
    decay_after: int
    decay_rate: float

    log_every: int
    eval_every: int
    checkpoint_every: int
    keep_checkpoints: int
    sample_length: int

    @property
    def run_dir(self) -> str:
        """`model_dir`, or its default."""
        stem = re.sub(r"[^\w-]+", "_", PurePath(self.data).name.split(".")[0]) if self.data else "demo"
        return storage.normalise(self.model_dir or f"runs/{stem or 'data'}")
