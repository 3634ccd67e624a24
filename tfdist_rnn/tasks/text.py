"""Language modelling, by character or by word."""

import math

import keras
import numpy as np

from tfdist_rnn.checkpoint.store import open_checkpoint
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.tasks import language_model
from tfdist_rnn.tasks.corpus import Corpus
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.tasks.task import Task
from tfdist_rnn.training.run import History


class TextTask(Task):
    def __init__(self, settings: Settings, corpus: Corpus) -> None:
        def streams(ids: np.ndarray, batch_size: int) -> Streams:
            return Streams.from_tokens(
                ids, batch_size=batch_size, window=settings.window, carry_state=settings.carry_state
            )

        def held_out(ids: np.ndarray | None) -> Streams | None:
            if ids is None:
                return None
            # Each stream starts without context, so a short text gets fewer streams: at least a window each.
            return streams(
                ids, settings.eval_batch_size or max(1, min(settings.batch_size, len(ids) // settings.window))
            )

        self._settings = settings
        self._vocabulary_size = len(corpus.vocabulary)
        self._architecture = language_model.Architecture(settings.cell, settings.units, settings.num_layers)
        self.train = streams(corpus.train, settings.batch_size)
        self.valid, self.test = held_out(corpus.valid), held_out(corpus.test)
        self.metadata = language_model.describe(self._architecture, corpus.vocabulary)

    def compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        settings = self._settings
        model = self._architecture.build(self._vocabulary_size, settings.dropout, settings.kernel, settings.precision)
        model.compile(optimizer, language_model.cross_entropy())
        return model

    def summary(self, history: History, checkpoint: str) -> list[str]:
        losses = {report["split"]: report["loss"] for report in history.reports if report["loss"] is not None}
        lines = [f"{split} loss {loss:.4f}  perplexity {perplexity(loss):.2f}" for split, loss in losses.items()]
        if self._settings.sample_length:
            trained = language_model.LanguageModel.load(open_checkpoint(checkpoint))
            lines += ["sample:", trained.generate("", self._settings.sample_length, seed=self._settings.seed)]
        return lines


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Above that, a float overflows.
