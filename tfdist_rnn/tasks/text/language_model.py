"""The language model: an embedding, a stateful stack and a softmax. Building it, sampling from it, and scoring."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.data.text_files import clean
from tfdist_rnn.kernels.names import KernelName
from tfdist_rnn.log import logger
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.tasks.architecture import RecurrentStack, load_trained
from tfdist_rnn.tasks.text.vocabulary import UNKNOWN_ID, Vocabulary
from tfdist_rnn.training.trainer import Trainer

_SCORING_WINDOW = 256


def build_model(stack: RecurrentStack, metadata: dict[str, Any]) -> keras.Model:
    size, tokens = len(metadata["vocabulary"]), keras.Input((None,), dtype="int32", name="tokens")
    layers = [stack.embedding(size), *stack.layers(), keras.layers.Dense(size, dtype=stack.dtype, name="logits")]
    return keras.Sequential([tokens, *layers], name="language_model")


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class LanguageModel:
    """A trained model on the local host, in float32, at any batch size."""

    def __init__(self, model: keras.Model, vocabulary: Vocabulary) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.step = PureStep(model)

    @classmethod
    def load(cls, checkpoint: Checkpoint, kernel: KernelName = "auto") -> Self:
        vocabulary = Vocabulary(checkpoint.metadata["tokens"], checkpoint.metadata["vocabulary"])
        return cls(load_trained(build_model, checkpoint, kernel), vocabulary)

    @classmethod
    def mean_of(cls, members: Sequence[Self]) -> Self:
        """The model whose distribution over the next token is the mean of theirs. They share a vocabulary."""
        if len(members) == 1:
            return members[0]
        tokens, each = keras.Input((None,), dtype="int32"), []
        for index, member in enumerate(members):
            named = keras.Model(member.model.inputs[0], member.model.outputs[0], name=f"member{index}")
            each.append(keras.ops.log_softmax(named(tokens)))
        return cls(
            keras.Model(tokens, keras.ops.logsumexp(keras.ops.stack(each, axis=-1), axis=[-1])), members[0].vocabulary
        )

    def generate(self, prompt: str, length: int, temperature: float = 0.8, top_k: int = 0, seed: int = 0) -> str:
        """The prompt and `length` more tokens. A temperature of 0 always takes the likeliest."""

        @tf.function(reduce_retracing=True, autograph=False)
        def read(ids: tf.Tensor, state: ModelState) -> tuple[tf.Tensor, ModelState]:
            logits, state = self.step(ids[None], state, needs_gradient=False)
            return logits[0, -1], state

        prompt = clean(prompt)
        ids = self.vocabulary.encode(prompt)
        if (ids == UNKNOWN_ID).any():
            logger.warning("%d of the prompt's tokens were not seen in training.", (ids == UNKNOWN_ID).sum())
        ids = ids if len(ids) else self.vocabulary.encode("\n")
        state, random, generated = self.step.zero_state(1), np.random.default_rng(seed), []
        for _ in range(length):
            logits, state = read(tf.constant(ids, tf.int32), state)
            generated.append(_draw(logits.numpy().astype(np.float64), temperature, top_k, random))
            ids = np.array(generated[-1:])
        text = self.vocabulary.decode(generated)
        needs_space = self.vocabulary.kind == "word" and prompt[-1:].strip() and text[:1].strip()
        return prompt + (" " if needs_space else "") + text

    def score(self, ids: np.ndarray, batch_size: int) -> float:
        """The mean loss, in nats, of every token but the first."""
        self.model.compile(optimizer=None, loss=cross_entropy())
        streams = Streams.from_tokens(ids, batch_size=batch_size, window=_SCORING_WINDOW)
        return Trainer(self.model, verbose=False).evaluate(streams)["loss"]


def _draw(logits: np.ndarray, temperature: float, top_k: int, random: np.random.Generator) -> int:
    logits[UNKNOWN_ID] = -np.inf
    if 0 < top_k < len(logits):
        logits[np.argpartition(logits, -top_k)[:-top_k]] = -np.inf
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    return int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))
