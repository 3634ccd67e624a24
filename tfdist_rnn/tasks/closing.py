"""The end of a run: its summary, and the files and pictures that go into its directory."""

import importlib.util

from tfdist_rnn import storage
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.log import logger
from tfdist_rnn.tasks import pictures
from tfdist_rnn.tasks.task import Task
from tfdist_rnn.training.run import History


def close_run(task: Task, history: History) -> list[str]:
    """Writes the files, and returns the lines to print."""
    model_dir = task.settings.run_dir
    store = Store(model_dir)
    latest, best = store.latest() or model_dir, store.best()
    lines = [f"step {history.step} (epoch {history.step / len(task.train):.2f})", f"checkpoint {latest}"]
    if best not in (None, latest):
        lines.append(f"lowest validation loss at {best}")
    summary = task.summary(history, latest)
    files = dict(summary.files)
    if task.settings.plots is not False:
        if importlib.util.find_spec("matplotlib"):
            drawings = {"loss.png": lambda: pictures.loss_curves(history.reports), **summary.pictures}
            files |= {name: draw() for name, draw in drawings.items()}
        else:
            logger.info("For pictures of the run: pip install 'tfdist-rnn[plots]'")
    for name, content in files.items():
        storage.replace_bytes(storage.join(model_dir, name), content)
    if files:
        lines.append(f"wrote {', '.join(files)} in {model_dir}")
    return lines + summary.lines
