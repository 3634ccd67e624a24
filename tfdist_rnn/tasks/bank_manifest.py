"""`bank.json`: which members a model directory holds, and what each was trained on. See docs/bank.md."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from tfdist_rnn import storage
from tfdist_rnn.bank.names import is_plain, member_path
from tfdist_rnn.errors import CheckpointError

NAME = "bank.json"
_FORMAT, _VERSION = "tfdist_rnn bank", 1
TRAINING, SKIPPED = "training", "skipped"


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    directory: str  # Under members/.
    source: Any
    status: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model_dir: str
    one_model_per: str | None
    members: list[Entry]

    def path_of(self, member: Entry) -> str:
        return member_path(self.model_dir, member.directory)

    def write(self) -> None:
        content = {
            "format": _FORMAT,
            "format_version": _VERSION,
            "one_model_per": self.one_model_per,
            "members": list(map(dataclasses.asdict, self.members)),
        }
        storage.make_directory(self.model_dir)
        storage.replace_bytes(storage.join(self.model_dir, NAME), json.dumps(content, indent=1).encode() + b"\n")


def is_bank(model_dir: str) -> bool:
    return storage.exists(storage.join(storage.normalise(model_dir), NAME))


def read_manifest(model_dir: str) -> Manifest:
    model_dir = storage.normalise(model_dir)
    path = storage.join(model_dir, NAME)
    try:
        content = json.loads(storage.read_bytes(path))
        if content["format"] == _FORMAT and content["format_version"] > _VERSION:
            raise CheckpointError(
                f"{path} has format version {content['format_version']}. Upgrade tfdist_rnn to open it."
            )
        members = [Entry(**each) for each in content["members"]]
        if content["format"] != _FORMAT or not all(is_plain(each.directory) for each in members):
            raise ValueError
        return Manifest(model_dir=model_dir, one_model_per=content["one_model_per"], members=members)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged. Remove it and run the train command again, which keeps the members and rewrites it."
        ) from error
