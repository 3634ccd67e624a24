import keras
import numpy as np

from tfdist_rnn import Streams, Trainer
from tfdist_rnn.tasks.architecture import load_trained
from tfdist_rnn.tasks.experiment import Experiment, Summary
from tfdist_rnn.tasks.output import Output


def build_model(stack, metadata):
    layers = [stack.embedding(metadata["base"]), *stack.layers(), keras.layers.Dense(metadata["base"], name="head")]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *layers])


class DigitExperiment(Experiment):
    def __init__(self, digits, settings, own, seed):
        self.train, self.metadata = Streams.from_tokens(digits, batch_size=2, window=5), {"base": own.base}

    def compiled_model(self, stack, optimizer):
        model = build_model(stack, self.metadata)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def summarise(self, reports, checkpoint):
        return Summary([f"digits in base {self.metadata['base']}"])


build = DigitExperiment


def predict(digits, settings, own, ensemble):
    streams = Streams.from_tokens(np.append(digits, 0), batch_size=1, window=len(digits))
    models = [load_trained(build_model, checkpoint, settings.kernel) for checkpoint in ensemble.checkpoints]
    logits = np.mean([Trainer(model, verbose=False).predict(streams) for model in models], axis=0)
    return Output(own.joiner.join(map(str, logits.argmax(-1).ravel())).encode())
