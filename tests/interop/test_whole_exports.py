"""An export holds the whole model, or says what it leaves out and how to get the rest."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist_rnn
from tests.support import stock_runner
from tests.support.checkpoints import assert_within, fixture, randomise, restore, saved
from tests.support.common import reference_path
from tfdist_rnn.kernels import reference

pytest.importorskip("onnxruntime")
random = np.random.default_rng(0)
X = random.normal(size=(3, 4, 2)).astype("float32")
slow = pytest.mark.slow


def omissions(result):
    return [note for note in result.notes if note.startswith("not the whole model:")]


def run_export(model, to, directory, inputs):
    result = tfdist_rnn.export(model, directory / f"whole.{to}", to)
    assert not omissions(result)
    return stock_runner.run(to, result.output, inputs)


class Encoder(keras.Layer):
    def __init__(self, recurrent):
        super().__init__()
        self.stack = {"layers": [recurrent, layers.GRU(3, return_sequences=True)]}

    def call(self, x):
        for layer in self.stack["layers"]:
            x = layer(x)
        return x


class Model(keras.Model):
    """As people write one: a common name, no `get_config`, and arguments that no config could hold."""

    def __init__(self, recurrent):
        super().__init__()
        self.encoder, self.head = Encoder(recurrent), layers.Dense(2)

    def call(self, x):
        return 2 * self.head(self.encoder(x))


def subclassed():
    model = Model(layers.LSTM(3, "relu", return_sequences=True))
    model(X)
    return model


@pytest.mark.parametrize(
    "to", ["onnx", "keras", pytest.param("saved_model", marks=slow), pytest.param("tflite", marks=slow)]
)
def test_the_advice_for_a_subclasss_checkpoint_gives_the_whole_model(to, tmp_path):
    trained = subclassed()
    path = saved(trained, tmp_path)
    printed = restore(path, f"--to={to}", f"--output={tmp_path / f'part.{to}'}").stdout
    assert "not the whole model:" in printed and "dense/kernel" in printed
    assert "call it once, and pass tfdist_rnn.load_model(path, model) to tfdist_rnn.export" in printed

    model = tfdist_rnn.load_model(path, subclassed())
    results = run_export(model, to, tmp_path, {"x": X})
    assert ("step" in results) == (to != "keras")
    for found in results.values():
        assert_within(found, trained(X))
    assert [type(each) for each in model.encoder.stack["layers"]] == [layers.LSTM, layers.GRU]
    assert_within(model(X), trained(X))


class Translator(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(9, 3, mask_zero=True)
        self.encoder, self.decoder = layers.Bidirectional(layers.GRU(2)), tfdist_rnn.CudnnGRU(4, return_sequences=True)
        self.scale = self.add_weight(shape=(4,))

    def call(self, inputs):
        y = self.decoder(inputs["target"], initial_state=self.encoder(self.embedding(inputs["source"])))
        return tf.reduce_sum(y * self.scale, 1) / y.shape[1]


def test_a_subclass_with_tokens_weights_and_python_of_its_own_under_a_strategy(tmp_path):
    inputs = {"source": np.array([[1, 2, 0], [3, 0, 0], [8, 7, 6]], "int32"), "target": X}
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        model = Translator()
        model(inputs)
    expected = randomise(model)(inputs)
    result = tfdist_rnn.export(model, tmp_path / "m.onnx", "onnx")
    assert "source [None, 3] int32, target [None, 4, 2] float32" in result.notes[0]
    assert_within(stock_runner.run("onnx", result.output, inputs)["sequence"], expected)
    with pytest.raises(tfdist_rnn.CheckpointError, match="tflite and onnx can"):
        tfdist_rnn.export(model, tmp_path / "m.keras", "keras")


@pytest.mark.parametrize(
    ("name", "to", "rnn", "missing"),
    [
        ("keras3_lstm_archive", "keras", None, None),
        ("keras3_lstm_archive", "keras", "rnn_a", "leave out rnn"),
        ("keras3_lstm_archive", "tf1", "rnn_b", "rnn_a"),
        ("keras3_lstm_archive", "tf1", None, None),
        ("keras3_gru_weights", "keras", None, "kernel"),
        ("tf1_gru_frozen", "canonical", None, "what connects them"),
    ],
)
def test_the_result_says_what_is_left_out(name, to, rnn, missing, tmp_path):
    found = omissions(tfdist_rnn.export(fixture(name).path, tmp_path / f"out.{to}", to, rnn=rnn))
    assert missing in found[0] if missing else not found


def frames(steps):
    convolved = keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(2, 3), layers.MaxPooling2D()])
    each = [convolved, layers.BatchNormalization(), layers.Flatten()]
    return [keras.Input((steps, 6, 6, 1)), *map(layers.TimeDistributed, each), layers.LSTM(4), layers.Dense(2)]


def sentences(steps):
    words = [layers.Embedding(9, 3), layers.Bidirectional(layers.GRU(2))]
    return [keras.Input((steps, 5), dtype="int32"), *map(layers.TimeDistributed, words), layers.GRU(3)]


@pytest.mark.parametrize("to", ["onnx", pytest.param("tflite", marks=slow), pytest.param("saved_model", marks=slow)])
@pytest.mark.parametrize(("build", "steps"), [(frames, 4), (sentences, None)])
def test_time_distributed_is_exported(build, steps, to, tmp_path):
    model = randomise(keras.Sequential(build(steps)))
    x = random.uniform(0, 9, (3, 4, *model.input_shape[2:])).astype(model.inputs[0].dtype)
    results = run_export(model, to, tmp_path, {"x": x})
    assert_within(results["sequence"], model(x))
    assert ("step" in results) == (build is frames)


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_the_case_time_distributed_conv_export(to, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(reference_path("cases", "files", "time_distributed_conv_export", "make.py"))
    x = random.normal(size=(3, 4, 6, 6, 1)).astype("float32")
    assert_within(
        run_export("model.keras", to, tmp_path, {"x": x})["sequence"], keras.models.load_model("model.keras")(x)
    )


@slow
def test_a_layer_that_runs_a_fixed_number_of_steps_is_exported_to_tflite(tmp_path):
    stack = layers.GRU(2), layers.RepeatVector(6), layers.LSTM(3, return_sequences=True), layers.Flatten()
    model = randomise(keras.Sequential([keras.Input((None, 1)), *stack, layers.Dense(2)]))
    x = random.normal(size=(3, 4, 1)).astype("float32")
    assert_within(run_export(model, "tflite", tmp_path, {"x": x})["sequence"], model(x))


def test_a_layer_that_states_its_shapes_is_exported_to_tflite(tmp_path):
    def doubled(x):
        width = tf.minimum(tf.size(x), 2)  # Which the converter cannot know.
        return tf.ensure_shape(2 * x[..., :width], [None, None, 2])

    stated = layers.Lambda(lambda x: doubled(x) + tf.function(doubled)(x), (None, 2))
    model = randomise(keras.Sequential([keras.Input((None, 2)), stated, layers.GRU(2)]))
    assert_within(run_export(model, "tflite", tmp_path, {"x": X})["sequence"], model(X))


def test_an_autoencoders_export_runs_it_a_few_times_and_not_once_for_each_step(tmp_path, monkeypatch):
    stack = layers.LSTM(2), layers.RepeatVector(30), layers.LSTM(2, return_sequences=True)
    keras.Sequential([keras.Input((30, 1)), *stack]).save(tmp_path / "model.keras")
    jobs, run = [], reference._run_time_major
    monkeypatch.setattr(reference, "_run_time_major", lambda job: jobs.append(job) or run(job))
    tfdist_rnn.export(tmp_path / "model.keras", tmp_path / "m.onnx", "onnx")
    assert 0 < len(jobs) <= 2 * 5


def test_a_model_that_looks_far_back_has_no_step_form_and_removes_an_old_one(tmp_path):
    (tmp_path / "m.step.onnx").write_text("of an earlier model")
    delayed = layers.Lambda(lambda x: x + tf.pad(x, [[0, 0], [12, 0], [0, 0]])[:, :-12])
    model = keras.Sequential([keras.Input((20, 2)), delayed, layers.GRU(2)])
    tfdist_rnn.export(model, tmp_path / "m.onnx", "onnx", overwrite=True)
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]


@slow
def test_a_dilated_convolution_has_no_step_form(tmp_path):
    model = keras.Sequential(
        [keras.Input((None, 2)), layers.Conv1D(2, 2, dilation_rate=12, padding="causal"), layers.GRU(2)]
    )
    assert "step" not in run_export(model, "saved_model", tmp_path, {"x": X})
