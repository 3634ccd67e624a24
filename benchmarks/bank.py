"""Times a bank of models against the usual ways of training many, side by side. It takes about 10 minutes on 2 cores.

    python benchmarks/bank.py [--part steps|start_to_finish|growth]

Every model is an LSTM and a dense layer, with Adam and data of its own. Each contender has a process to itself.

steps: one step of every model, after compilation. The contenders take turns, so that a busy moment costs each the
    same. They must first give one loss from the same weights. The bank is timed through its public `fit`, input
    included; the others get a batch that is already a tensor. A loop is timed on 8 of its models, and scaled.
start_to_finish: 64 small models for 200 steps, from building the first to having trained the last. The bank also
    writes every member's model directory. A fresh Keras `fit` is timed on 6 models, and scaled without the first.
growth: the same run of the bank for 64 and for 640 models.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
from harness import Contender, Work, peak_megabytes, race


class Shape(NamedTuple):
    models: int
    batch: int
    steps: int
    inputs: int
    units: int


WIDE, SMALL = Shape(10, 32, 50, 20, 150), Shape(64, 16, 48, 4, 32)
BATCHES = 10  # In each model's data.
LOOP_SAMPLE, FIT_SAMPLE = 8, 6
WHOLE_RUN = 200


def data(shape, index):
    x = np.random.default_rng(index).standard_normal((BATCHES * shape.batch, shape.steps, shape.inputs), np.float32)
    return x, x[:, -3:].sum(axis=1)


def first_batch(shape, index):
    return [part[: shape.batch] for part in data(shape, index)]


def common_weights(shape):
    gates = 4 * shape.units
    shapes = [(shape.inputs, gates), (shape.units, gates), (gates,), (shape.units, shape.inputs), (shape.inputs,)]
    return [np.random.default_rng(0).uniform(-0.2, 0.2, each).astype(np.float32) for each in shapes]


def import_keras():
    from tfdist_rnn import runtime

    runtime.import_tensorflow()
    return sys.modules["keras"]


def keras_model(shape, weights=None, **options):
    keras = import_keras()
    layers = [keras.layers.LSTM(shape.units), keras.layers.Dense(shape.inputs)]
    model = keras.Sequential([keras.Input((shape.steps, shape.inputs)), *layers])
    model.compile("adam", "mse", **options)
    if weights:
        model.set_weights(weights)
    return model


def make_bank(shape, weights=None, model_dir=None):
    import_keras()
    from tfdist_rnn import ModelBank, Streams

    streams = [Streams.from_sequences(*data(shape, k), batch_size=shape.batch, seed=k) for k in range(shape.models)]
    return ModelBank(lambda: keras_model(shape, weights), shape.models, model_dir, verbose=False), streams


# The contenders. The result of each is the first model's loss before training.


def bank(shape):
    shape = Shape(*shape)
    models, streams = make_bank(shape, common_weights(shape))
    x, y = first_batch(shape, 0)
    first = type(streams[0]).from_sequences(x, y, batch_size=shape.batch)
    loss = models.fit(streams, steps=0, test_data=first)[0].loss("test")
    turns = itertools.count(1)
    return Work(lambda: models.fit(streams, steps=50 * next(turns)), (loss,), repeats=50)


def keras_steps(models, batches, jit_compile):
    """Keras's own `train_step`, without the overhead of `fit`."""
    tf = sys.modules["tensorflow"]
    functions = [tf.function(model.train_step, jit_compile=jit_compile) for model in models]
    batches = tf.nest.map_structure(tf.constant, batches)

    def step():
        return [float(function(batch)["loss"]) for function, batch in zip(functions, batches, strict=True)]

    return step


def keras_loop(shape, jit_compile):
    shape = Shape(*shape)
    models = [keras_model(shape, common_weights(shape)) for _ in range(LOOP_SAMPLE)]
    step = keras_steps(models, [tuple(first_batch(shape, k)) for k in range(LOOP_SAMPLE)], jit_compile)
    return Work(step, (step()[0],), LOOP_SAMPLE / shape.models)


def keras_merged(shape):
    keras, shape = import_keras(), Shape(*shape)
    models = [keras_model(shape, common_weights(shape)) for _ in range(shape.models)]
    merged = keras.Model([model.inputs[0] for model in models], [model.outputs[0] for model in models])
    merged.compile("adam", ["mse"] * shape.models)
    x, y = zip(*(first_batch(shape, k) for k in range(shape.models)), strict=True)
    loss = float(np.mean((models[0](x[0]).numpy() - y[0]) ** 2))
    return Work(keras_steps([merged], [(list(x), list(y))], jit_compile=False), (loss,))


def pytorch_loop(shape):
    import torch

    shape = Shape(*shape)

    def one_model(index):
        lstm, dense = (
            torch.nn.LSTM(shape.inputs, shape.units, batch_first=True),
            torch.nn.Linear(shape.units, shape.inputs),
        )
        kernel, recurrent, bias, *head = common_weights(shape)
        parameters = [*lstm.parameters(), *dense.parameters()]
        for parameter, value in zip(parameters, [kernel, recurrent, bias, 0 * bias, *head], strict=True):
            parameter.data.copy_(torch.from_numpy(value.T))
        optimizer = torch.optim.Adam(parameters, fused=True)
        x, y = map(torch.from_numpy, first_batch(shape, index))

        def step():
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(dense(lstm(x)[0][:, -1]), y)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    steps = [one_model(index) for index in range(LOOP_SAMPLE)]
    return Work(lambda: [step() for step in steps], (steps[0](),), LOOP_SAMPLE / shape.models)


PEERS = {
    "Keras loop": ("keras_loop", {"jit_compile": False}),
    "Keras loop with XLA": ("keras_loop", {"jit_compile": True}),
    "merged Keras model": ("keras_merged", {}),
    "PyTorch loop": ("pytorch_loop", {}),
}


def whole_bank(models):
    import_keras()
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        members, streams = make_bank(SMALL._replace(models=models), model_dir=directory)
        results = members.fit(streams, steps=WHOLE_RUN)
        seconds = time.perf_counter() - start
    if {(result.status, result.step) for result in results} != {("finished", WHOLE_RUN)}:
        raise SystemExit("Not every member finished.")
    print(json.dumps([seconds, peak_megabytes()]))


def fresh_fits(jit_compile):
    import_keras()
    times = []
    for index in range(FIT_SAMPLE):
        start = time.perf_counter()
        model = keras_model(SMALL, jit_compile=jit_compile)
        model.fit(*data(SMALL, index), batch_size=SMALL.batch, epochs=WHOLE_RUN // BATCHES, verbose=0)
        times.append(time.perf_counter() - start)
    print(json.dumps(statistics.median(times[1:]) * SMALL.models))


def result_of(function, *arguments):
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare_steps(shape, peers, rounds):
    print(f"One step of every model, {shape}:")
    chosen = {"bank": ("bank", {})} | {name: PEERS[name] for name in peers}
    racing = {name: Contender(f"bank:{work}", {"shape": shape} | more) for name, (work, more) in chosen.items()}
    measured = race(racing, rounds, seconds=1, tolerance=1e-4)
    for name, each in measured.items():
        print(f"  {name:<22}{each.median:7.1f} ms ±{each.spread:.0%}")
    ours = measured.pop("bank").median
    print(f"  speed-up over the best of the others: {min(each.median for each in measured.values()) / ours:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", action="append", choices=["steps", "start_to_finish", "growth"])
    parser.add_argument("--peer", action="append", choices=PEERS, help="By default, all.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        globals()[flags.child[0]](*flags.child[1:])
        return

    parts = set(flags.part or ["steps", "start_to_finish", "growth"])
    for shape in (WIDE, SMALL) if "steps" in parts else ():
        compare_steps(shape, flags.peer or PEERS, flags.rounds)
    if parts - {"steps"}:
        seconds, peak = result_of(whole_bank, SMALL.models)
        print(f"{SMALL.models} models for {WHOLE_RUN} steps: the bank takes {seconds:.1f} s and {peak:,.0f} MiB")
    if "start_to_finish" in parts:
        plain, compiled = result_of(fresh_fits, False), result_of(fresh_fits, True)
        print(f"  a fresh Keras fit for each takes {plain:.1f} s, and with XLA {compiled:.1f} s")
        print(f"  speed-up over the better: {min(plain, compiled) / seconds:.1f}")
    if "growth" in parts:
        more_seconds, more_peak = result_of(whole_bank, 10 * SMALL.models)
        print(f"{10 * SMALL.models} models: {more_seconds:.1f} s and {more_peak:,.0f} MiB")
        print(f"  growth in time: {more_seconds / seconds:.1f}; in peak memory: {more_peak / peak:.1f}")


if __name__ == "__main__":
    main()
