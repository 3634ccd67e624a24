"""Measures how long `restore` takes to inspect a large checkpoint, and the peak memory of each conversion of it.

    python benchmarks/conversion.py [--megabytes=1024] [--to=canonical,onnx]

Every figure is of a process of its own. Memory is given over that of a process that only imports the same libraries,
and as a multiple of the checkpoint's size. It needs about six times that size on disk, for a while.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OUTPUTS = {
    "canonical": "copy",
    "keras": "m.keras",
    "saved_model": "saved",
    "onnx": "m.onnx",
    "torch": "m.pt",
    "tf1": "m.ckpt",
    "tflite": "m.tflite",
}
LAYERS = 8
MAKE = """
import sys, keras, numpy as np, safetensors.numpy, tfdist_rnn
units, layers = int(sys.argv[1]), int(sys.argv[2])
rnn = tfdist_rnn.CudnnLSTM(units, num_layers=layers, recurrent_initializer="glorot_uniform", name="rnn")
model = keras.Sequential([keras.Input((None, units)), rnn, keras.layers.Dense(8)])
tfdist_rnn.CheckpointHandler("ours", model).save(1)
model.save_weights("m.weights.h5")
arrays = {}
for index in range(layers):
    kernel, recurrent, bias = (each.numpy() for each in rnn.weights[3 * index :][:3])
    level = {"weight_ih": kernel.T, "weight_hh": recurrent.T, "bias_ih": bias, "bias_hh": bias}
    arrays |= {f"rnn.{role}_l{index}": np.ascontiguousarray(each) for role, each in level.items()}
safetensors.numpy.save_file(arrays, "m.safetensors")
"""


def measure(directory, *arguments):
    """The seconds and the peak resident bytes of a Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=directory, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace"))
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--to", default=",".join(OUTPUTS), help="the formats to write; empty for none")
    parser.add_argument("--sources", default="ours", help="any of ours, m.weights.h5 and m.safetensors")
    options = parser.parse_args()
    units = math.isqrt((options.megabytes << 20) // (32 * LAYERS))
    with tempfile.TemporaryDirectory() as directory:
        measure(directory, "-c", MAKE, units, LAYERS)
        size = Path(directory, "m.safetensors").stat().st_size
        print(f"{LAYERS} layers of {units} units, {size / 2**30:.2f} GiB")
        for source in ("ours", "m.weights.h5", "m.safetensors"):
            seconds = min(measure(directory, "-m", "tfdist_rnn.restore", f"--checkpoint={source}")[0] for _ in range(3))
            print(f"inspect {source:<14} {seconds:.2f} s", flush=True)
        idle = {}
        for to in filter(None, options.to.split(",")):
            libraries = "keras" + {"torch": ", torch", "onnx": ", onnx, onnxruntime"}.get(to, "")
            idle[libraries] = idle.get(libraries) or measure(directory, "-c", f"import {libraries}")[1]
            for source in options.sources.split(","):
                flags = f"--checkpoint={source}", f"--to={to}", f"--output=out/{OUTPUTS[to]}"
                over = measure(directory, "-m", "tfdist_rnn.restore", *flags)[1] - idle[libraries]
                print(f"{source} to {to:<12} {over / 2**30:.2f} GiB over idle, {over / size:.1f} x", flush=True)
                shutil.rmtree(Path(directory, "out"))


if __name__ == "__main__":
    main()
