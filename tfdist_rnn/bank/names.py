"""Where a member lives. Its name may be any text, such as a series id, and its directory is always a plain name."""

import collections
import hashlib
import re
import unicodedata
from collections.abc import Sequence

from tfdist_rnn import storage

_MAX_BYTES = 100


def member_directories(names: Sequence[str]) -> list[str]:
    """Distinct names get distinct directories, also on a file system that ignores case."""
    stems = [re.sub(r"[^\w.+-]+|^[.-]+|\.+$", "_", name) or "_" for name in names]
    uses = collections.Counter(map(_folded, stems))
    return [
        stem if uses[_folded(stem)] == 1 and len(stem.encode()) <= _MAX_BYTES else _with_digest(stem, name)
        for name, stem in zip(names, stems, strict=True)
    ]


def is_plain(directory: str) -> bool:
    """Whether a name that was read from a file could be one of these, and so stays under `members/`."""
    return re.fullmatch(r"[\w+][\w.+~-]*", directory) is not None


def member_path(model_dir: str, directory: str) -> str:
    return storage.join(model_dir, "members", directory)


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFKC", stem).casefold()


def _with_digest(stem: str, name: str) -> str:
    """No stem has a tilde, so this cannot be another member's plain name."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{stem.encode()[:_MAX_BYTES].decode(errors='ignore')}~{digest}"
