"""How the time to the first step, and memory, grow with the size of a corpus and of a table. Linux only.

    python benchmarks/large_data.py

Each size trains for one step in a process of its own: once with an empty cache, and once more with it filled. Memory
is the peak of `RssAnon`, which leaves out mapped files. The files are made in a temporary directory and removed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

MOST_TIME, MOST_MEMORY = 12, 1.25


def write_corpus(path, megabytes):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), random.integers(2, 9))) for _ in range(5000)]
    block = "".join(" ".join(line) + "\n" for line in random.choice(words, (15_000, 12)).tolist()).encode()[: 10**6]
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(block)


def write_table(path, rows):
    random = np.random.default_rng(0)
    columns = {name: random.normal(size=rows).cumsum().round(3) for name in ("y", "a", "b", "c")}
    columns["kind"] = random.choice(["north", "south", "calm"], rows)
    pd.DataFrame({"time": pd.date_range("2000-01-01", periods=rows, freq="min"), **columns}).to_csv(path, index=False)


def first_step(directory, flags):
    """Seconds until the first step is reported, and the peak memory in MB of the whole run."""
    with tempfile.TemporaryDirectory(dir=directory) as model_dir:
        command = [sys.executable, "-m", "tfdist_rnn.train", *flags, f"--model_dir={model_dir}", "--steps=1"]
        command += ["--valid_fraction=0", "--noplots", "--verbosity=error"]
        environment = os.environ | {"TFDIST_RNN_CACHE": str(directory / "cache")}
        metrics, start, seconds, peak = Path(model_dir, "metrics.jsonl"), time.monotonic(), None, 0
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, int(found[1]) if found else 0)
                if seconds is None and metrics.exists() and metrics.stat().st_size:
                    seconds = time.monotonic() - start
                time.sleep(0.01)
        if process.returncode:
            sys.exit(f"train failed with status {process.returncode}")
        return seconds, peak / 1024


def growth(name, sizes, unit, write, flags):
    """Prints a line for each size, and returns the ratios of time and of memory with an empty cache."""
    results = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            write(path, size)
            cold, warm = (first_step(path.parent, [f"--data={path}", *flags]) for _ in range(2))
        figures = "first step {:5.1f} s, peak {:4.0f} MB"
        print(f"{name} {size:>9,} {unit:<4}  {figures.format(*cold)}; cached: {figures.format(*warm)}", flush=True)
        results.append(cold)
    return np.divide(results[1], results[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--tokens", choices=["char", "word"], default="char")
    arguments = parser.parse_args()
    text_flags = [f"--tokens={arguments.tokens}", "--sample_length=0"]
    corpus_time, corpus_memory = growth("corpus.txt", arguments.megabytes, "MB", write_corpus, text_flags)
    table_time, _ = growth("table.csv", arguments.rows, "rows", write_table, ["--target=y", "--test_fraction=0"])
    print(f"corpus: time x{corpus_time:.2f} (at most {MOST_TIME}), memory x{corpus_memory:.2f} (below {MOST_MEMORY})")
    print(f"table: time x{table_time:.2f} (at most {MOST_TIME})")
    return int(max(corpus_time, table_time) > MOST_TIME or corpus_memory >= MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
