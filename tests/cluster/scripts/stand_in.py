"""A task without TensorFlow. It prints what it was given, and then does what `ACTS` says for it, as JSON.

An act is an exit status, "wait", "raise", or a list with an act for each time that the task is started. A task acts
only once all have reported, so that none is stopped before it has.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

config = json.loads(os.environ["TF_CONFIG"])
name = "{type}:{index}".format(**config["task"])
start = len(list(Path().glob(f"{name}.*.json")))
act = json.loads(os.environ.get("ACTS", "{}")).get(name, 0)
act = act[min(start, len(act) - 1)] if isinstance(act, list) else act

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
report = {
    "arguments": sys.argv[1:],
    "config": config,
    "variables": dict(os.environ),
    "pids": [os.getpid(), *([subprocess.Popen(["sleep", "600"]).pid] if act == "wait" else [])],
    "network": str(Path("/proc/self/ns/net").resolve()).rpartition("/")[2],
}
print("hello from", name, flush=True)
Path(f"{name}.draft").write_text(json.dumps(report))
Path(f"{name}.draft").rename(f"{name}.{start}.json")

while len(list(Path().glob("*.0.json"))) < int(os.environ.get("TASKS", 0)):
    time.sleep(0.02)
while act == "wait" and not Path("finish").exists():
    time.sleep(0.02)
if act == "raise":
    time.sleep(0.5)  # Peers that lose it may well be seen to exit first.
    raise ZeroDivisionError("the real cause")
sys.exit(0 if act == "wait" else act)
