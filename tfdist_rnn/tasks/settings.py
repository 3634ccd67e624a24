"""Everything that `train` is told. The flags of the same names document the fields."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    strategy: str
    replicas: int | None
    model_dir: str | None
    seed: int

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
