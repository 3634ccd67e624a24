"""Runs exports in their own runtimes, whole and a step at a time. It never imports tfdist_rnn.

As a script, it takes a JSON list of [format, path, inputs.npz, results.npz].
"""

import json
import sys
import warnings

import numpy as np


def saved_model(path):
    import tensorflow as tf

    loaded = tf.saved_model.load(path)

    def form(function):
        shapes = {name: spec.shape for name, spec in function.structured_input_signature[1].items()}
        return shapes, lambda arrays: (loaded, function(**{name: tf.constant(each) for name, each in arrays.items()}))[
            1
        ]

    return {name: form(function) for name, function in loaded.signatures.items()}


def tflite(path):
    import tensorflow as tf

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        interpreter = tf.lite.Interpreter(model_path=path)

    def form(runner):
        return {name: each["shape"] for name, each in runner.get_input_details().items()}, lambda arrays: runner(
            **arrays
        )

    return {name: form(interpreter.get_signature_runner(name)) for name in interpreter.get_signature_list()}


def onnx(path):
    from pathlib import Path

    import onnxruntime

    def form(file):
        session = onnxruntime.InferenceSession(file)
        names = [each.name for each in session.get_outputs()]
        shapes = {each.name: each.shape for each in session.get_inputs()}
        return shapes, lambda arrays: dict(zip(names, session.run(names, arrays), strict=True))

    files = {"sequence": path, "step": path.replace(".onnx", ".step.onnx")}
    return {name: form(file) for name, file in files.items() if Path(file).exists()}


def keras(path):
    import keras

    model = keras.models.load_model(path)
    shapes = {each.name: each.shape for each in model.inputs}

    def sequence(arrays):
        outputs = model(
            arrays
            if isinstance(model.input, dict)
            else [arrays[name] for name in shapes]
            if len(shapes) > 1
            else arrays[model.inputs[0].name]
        )
        return outputs if isinstance(outputs, dict) else {"output": outputs}

    def step(arrays):
        outputs = sequence(
            {name: each if name.startswith("state_") else each[:, None] for name, each in arrays.items()}
        )
        return outputs | {"output": outputs["output"][:, 0] if len(outputs["output"].shape) > 2 else outputs["output"]}

    return {"sequence": (shapes, sequence)} | (
        {"step": (shapes, step)} if any("state_" in name for name in shapes) else {}
    )


def frozen_graph(path):
    import tensorflow as tf

    with open(path, "rb") as file, tf.Graph().as_default() as graph:  # noqa: PTH123
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(file.read()), name="")
    session = tf.compat.v1.Session(graph=graph)
    return {"sequence": ({"x": None}, lambda arrays: {"output": session.run("y:0", {"x:0": arrays["x"]})})}


def torch(path):
    """The text model, from what docs/export.md says of its names."""
    import torch

    weights = torch.load(path, weights_only=True)
    tokens, units = weights["embedding.weight"].shape
    layers = sum(name.startswith("rnn.weight_hh") for name in weights)
    model = torch.nn.ModuleDict(
        {
            "embedding": torch.nn.Embedding(tokens, units),
            "rnn": torch.nn.LSTM(units, units, layers, batch_first=True),
            "logits": torch.nn.Linear(units, tokens),
        }
    )
    model.load_state_dict(weights)

    def run(ids, arrays):
        state = tuple(
            torch.tensor(arrays[f"state_{part}"]).reshape(len(ids), layers, units).transpose(0, 1).contiguous()
            for part in "hc"
        )
        with torch.no_grad():
            hidden, state = model.rnn(model.embedding(torch.tensor(ids)), state)
            last = {
                f"new_state_{part}": each.transpose(0, 1).flatten(1) for part, each in zip("hc", state, strict=True)
            }
            return {"output": model.logits(hidden).squeeze(1), **last}

    shapes = {"tokens": None, "state_h": [None, layers * units], "state_c": [None, layers * units]}
    return {
        "sequence": (shapes, lambda arrays: run(arrays["tokens"], arrays)),
        "step": (shapes, lambda arrays: run(arrays["tokens"][:, None], arrays)),
    }


def run(kind, path, inputs):
    """The first output of each form that the export has. For "step", that of every step."""
    results, rows = {}, len(next(iter(inputs.values())))
    for name, (shapes, function) in globals()[kind](str(path)).items():
        state = {
            key: np.zeros((rows, shape[1]), "float32") for key, shape in shapes.items() if key.startswith("state_")
        }
        given = [key for key in shapes if key not in state]
        named = inputs if len(given) > 1 else dict(zip(given, inputs.values(), strict=True))
        steps = []
        for time in range(next(iter(named.values())).shape[1]) if name == "step" else [slice(None)]:
            outputs = function({key: each[:, time] for key, each in named.items()} | state)
            state = {key: np.asarray(outputs[f"new_{key}"]) for key in state}
            steps.append(np.asarray(outputs[min(key for key in outputs if not key.startswith("new_state_"))]))
        results[name] = np.stack(steps, axis=1) if name == "step" else steps[0]
    return results


if __name__ == "__main__":
    for kind, path, inputs, results in json.loads(sys.argv[1]):
        np.savez(results, **run(kind, path, dict(np.load(inputs))))
    assert "tfdist_rnn" not in sys.modules
