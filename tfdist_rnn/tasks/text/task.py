"""Language modelling, by character or by word."""

import math

import keras
import numpy as np

from tfdist_rnn.checkpoint.store import open_checkpoint
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.tasks import language_model
from tfdist_rnn.tasks.architecture import Stack
from tfdist_rnn.tasks.corpus import DEFAULT_BATCH_SIZE, Corpus
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.tasks.task import DEFAULT_EPOCHS, EVAL_EVERY, LOG_EVERY, Summary, Task
from tfdist_rnn.training.run import History

DEFAULT_WINDOW = 50
DEMO_STEPS = 1000


class TextTask(Task):
    def __init__(self, settings: Settings, corpus: Corpus) -> None:
        batch_size, window = settings.batch_size or DEFAULT_BATCH_SIZE, settings.window or DEFAULT_WINDOW
        carry_state = settings.carry_state

        def held_out(ids: np.ndarray | None) -> Streams | None:
            if ids is None:
                return None
            # Each stream starts without context, so a short text gets fewer streams: at least a window each.
            streams = settings.eval_batch_size or max(1, min(batch_size, len(ids) // window))
            # With the state carried, the window does not change the loss. Longer ones keep a few streams quick.
            longer = max(batch_size // streams, 1) if carry_state and settings.eval_batch_size else 1
            return Streams.from_tokens(ids, batch_size=streams, window=window * longer, carry_state=carry_state)

        self.settings = settings
        self._vocabulary_size = len(corpus.vocabulary)
        self._stack = Stack.of(settings)
        self.train = Streams.from_tokens(corpus.train, batch_size=batch_size, window=window, carry_state=carry_state)
        self.valid, self.test = held_out(corpus.valid), held_out(corpus.test)
        self.metadata = language_model.describe(self._stack, corpus.vocabulary)

    @property
    def _default_steps(self) -> int:
        return DEFAULT_EPOCHS * len(self.train) if self.settings.data else DEMO_STEPS

    @property
    def _default_intervals(self) -> tuple[int, int]:
        return LOG_EVERY, EVAL_EVERY

    def _compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        settings = self.settings
        model = language_model.build(
            self._stack, self._vocabulary_size, settings.dropout, settings.kernel, settings.precision
        )
        model.compile(optimizer, language_model.cross_entropy())
        return model

    def summary(self, history: History, checkpoint: str) -> Summary:
        losses = {split: report["loss"] for split, report in self.last_reports(history).items()}
        lines = [f"{split} loss {loss:.4f}  perplexity {perplexity(loss):.2f}" for split, loss in losses.items()]
        if self.settings.sample_length:
            trained = language_model.LanguageModel.load(open_checkpoint(checkpoint))
            lines += ["sample:", trained.generate("", self.settings.sample_length, seed=self.settings.seed)]
        return Summary(lines)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Above that, a float overflows.
