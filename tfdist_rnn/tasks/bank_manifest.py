"""`bank.json`: which members a model directory holds, and what each was trained on. See docs/bank.md."""

import json
import re
from pathlib import PurePath
from typing import NamedTuple

from tfdist_rnn import storage
from tfdist_rnn.bank.names import is_plain
from tfdist_rnn.errors import CheckpointError

NAME = "bank.json"
_FORMAT, _VERSION = "tfdist_rnn bank", 1


class MemberRecord(NamedTuple):
    name: str
    directory: str  # Under members/.
    source: str | list[str] | None  # What `predict` routes by: a file's stem, a series' ids, or all the data.
    status: str


def file_stem(path: str) -> str:
    """The name without its directory and its type, compressed or not."""
    return PurePath(re.sub(r"(?i)\.(gz|bz2|xz|zip)$", "", path)).stem


def is_bank(model_dir: str) -> bool:
    return storage.exists(storage.join(storage.normalise(model_dir), NAME))


def write_manifest(model_dir: str, one_model_per: str | None, members: list[MemberRecord]) -> None:
    records = [each._asdict() for each in members]
    content = {"format": _FORMAT, "format_version": _VERSION, "one_model_per": one_model_per, "members": records}
    storage.make_directory(model_dir)
    storage.replace_bytes(storage.join(model_dir, NAME), json.dumps(content, indent=1).encode() + b"\n")


def read_manifest(model_dir: str) -> tuple[str | None, list[MemberRecord]]:
    """The bank's --one_model_per, and its members."""
    path = storage.join(model_dir, NAME)
    try:
        content = json.loads(storage.read_bytes(path))
        if content["format"] == _FORMAT and content["format_version"] > _VERSION:
            raise CheckpointError(
                f"{path} has format version {content['format_version']}. Upgrade tfdist_rnn to open it."
            )
        members = [MemberRecord(**each) for each in content["members"]]
        if content["format"] != _FORMAT or not all(is_plain(each.directory) for each in members):
            raise ValueError
        return content["one_model_per"], members
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged. Remove it and run the train command again, which keeps the members and rewrites it."
        ) from error
