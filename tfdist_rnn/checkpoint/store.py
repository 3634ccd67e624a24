"""The checkpoints of a model directory: adding one atomically, finding the latest good one, and pruning."""

import contextlib
import re
from typing import Any, NamedTuple

from tfdist_rnn import storage
from tfdist_rnn.checkpoint import format as checkpoint_format
from tfdist_rnn.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpointError
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.log import logger

_NAME = re.compile(r"step-(\d{8,})(?:-r(\d+))?")
_UNFINISHED = ".unfinished-"


class _Entry(NamedTuple):
    step: int
    revision: int  # Above 0 where the step's name was taken, as by a damaged checkpoint.
    path: str


class Store:
    """Any number of processes may read. Only the holder of the directory's lock may `add`."""

    def __init__(self, model_dir: storage.PathLike) -> None:
        self.model_dir = storage.normalise(model_dir)
        self._root = storage.join(self.model_dir, "checkpoints")
        self._sound: dict[str, bool] = {}

    def read_latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named and left alone."""
        entries = self._entries()
        for entry in reversed(entries):
            try:
                checkpoint = checkpoint_format.read(entry.path)
            except DamagedCheckpointError as error:
                if not storage.exists(entry.path):
                    return self.read_latest()  # A running trainer pruned it, so there is a newer one.
                self._sound[entry.path] = False
                logger.warning("%s It is left in place and skipped.", error)
            else:
                self._sound[entry.path] = True
                return checkpoint
        if entries:
            raise CheckpointError(
                f"Every checkpoint in {self._root} is damaged. Restore one from a backup, or use another directory "
                "to start again."
            )
        return None

    def paths(self) -> list[str]:
        """Every checkpoint, oldest first, whether whole or not."""
        return [entry.path for entry in self._entries()]

    def latest(self) -> str | None:
        return next((entry.path for entry in reversed(self._entries()) if self._is_sound(entry)), None)

    def best(self) -> str | None:
        """The checkpoint with the lowest validation loss, if any has one."""
        losses: dict[str, Any] = {
            entry.path: checkpoint_format.read_manifest(entry.path).get("valid_loss")
            for entry in self._entries()
            if self._is_sound(entry)
        }
        return min((path for path, loss in losses.items() if loss is not None), key=losses.__getitem__, default=None)

    def add(self, checkpoint: Checkpoint, keep: int) -> str:
        """Writes a checkpoint, and then removes all but the last `keep` and the best."""
        entries = self._entries()
        for entry in entries:
            if entry.step > checkpoint.step and self._is_sound(entry):
                raise CheckpointError(
                    f"Cannot save step {checkpoint.step}: {entry.path} is later. Restore it first, or use another "
                    "directory."
                )
        revision = max((entry.revision + 1 for entry in entries if entry.step == checkpoint.step), default=0)
        name = f"step-{checkpoint.step:08d}" + (f"-r{revision}" if revision else "")
        path = storage.join(self._root, name)
        # Where a directory cannot be renamed atomically, the manifest alone marks a checkpoint as complete.
        draft = storage.join(self._root, _UNFINISHED + name) if storage.is_local(path) else path
        try:
            for leftover in storage.list_names(self._root):
                if leftover.startswith(_UNFINISHED):
                    storage.remove(storage.join(self._root, leftover))
            checkpoint_format.write(draft, checkpoint)
            if draft != path:
                storage.rename(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                storage.remove(draft)
            raise CheckpointError(
                f"Cannot write the checkpoint {path}: {error.strerror or error}. Earlier checkpoints are intact; free "
                "some space or fix the directory, and run the same command to go on from the last one."
            ) from error
        self._sound[path] = True
        self._prune(keep)
        return path

    def _entries(self) -> list[_Entry]:
        matches = filter(None, map(_NAME.fullmatch, storage.list_names(self._root)))
        entries = sorted(_Entry(int(m[1]), int(m[2] or 0), storage.join(self._root, m[0])) for m in matches)
        if storage.is_local(self._root):
            return entries
        return [entry for entry in entries if storage.exists(storage.join(entry.path, MANIFEST))]

    def _is_sound(self, entry: _Entry) -> bool:
        """Reads the tensors once, and the manifest every time."""
        try:
            if entry.path not in self._sound:
                checkpoint_format.read(entry.path)
                self._sound[entry.path] = True
            checkpoint_format.read_manifest(entry.path)
        except DamagedCheckpointError:
            self._sound[entry.path] = False
        return self._sound[entry.path]

    def _prune(self, keep: int) -> None:
        sound = [entry for entry in self._entries() if self._is_sound(entry)]
        newest_revisions = list({entry.step: entry.path for entry in sound}.values())
        kept = {*newest_revisions[-keep:], self.best()}
        for entry in sound:
            if entry.path not in kept:
                try:
                    self._remove(entry.path)
                except OSError as error:
                    logger.warning("Cannot remove the old checkpoint %s: %s.", entry.path, error.strerror or error)

    def _remove(self, path: str) -> None:
        """First hides the checkpoint, so that a kill cannot leave half of it looking like damage."""
        del self._sound[path]
        if storage.is_local(path):
            hidden = storage.join(self._root, _UNFINISHED + "removal")
            storage.rename(path, hidden)
            path = hidden
        storage.remove(storage.join(path, MANIFEST))
        storage.remove(path)


def open_checkpoint(path: storage.PathLike) -> Checkpoint:
    """Reads one checkpoint, given itself or any of its files, or the latest good one of a model directory."""
    path = storage.normalise(path)
    parent, _, name = path.rpartition("/")
    if not storage.exists(path):
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
    if name == MANIFEST or name.removesuffix(".safetensors") in checkpoint_format.GROUPS:
        path = path if storage.list_names(path) else parent or "."
    if _NAME.fullmatch(name) or storage.exists(storage.join(path, MANIFEST)):
        return checkpoint_format.read(path)
    checkpoint = Store(path).read_latest()
    if checkpoint is None and name == "checkpoints":
        checkpoint = Store(parent or ".").read_latest()
    if checkpoint is None:
        raise CheckpointError(
            f"There is no checkpoint in {path}. Give a model directory, or one step-N directory in it."
        )
    return checkpoint
