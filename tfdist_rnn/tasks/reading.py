"""Which task a file is for, and reading it for that task. It imports no TensorFlow, so errors come at once."""

import csv
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tfdist_rnn import storage
from tfdist_rnn.data.sources import Source, expand
from tfdist_rnn.tasks.settings import Settings

if TYPE_CHECKING:
    from tfdist_rnn.tasks.array_data import ArrayData
    from tfdist_rnn.tasks.corpus import Corpus
    from tfdist_rnn.tasks.series_data import SeriesData

Data: TypeAlias = "Corpus | SeriesData | ArrayData"

_TASK_OF_SUFFIX = dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".parquet", ".pq", ".xls", ".xlsx"), "series")
_TASK_OF_SUFFIX |= dict.fromkeys((".npz", ".npy"), "arrays")
_NUMERIC_CELL = re.compile(r"""["\s]*[-+]?[.,]?\d[\d\s,.:/+\-"eETZ]*""")


def task_of(data: str | None) -> str:
    """By the name of the first file, or else by how it begins."""
    if data is None:
        return "text"
    path = expand(data)[0]
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.lower())).suffix
    if suffix in _TASK_OF_SUFFIX:
        return _TASK_OF_SUFFIX[suffix]
    if not Path(storage.normalise(path)).is_file():  # A pipe can be read only once.
        return "text"
    head = Source(path).head(2**14)
    if head.startswith(b"PK\x03\x04") and b".npy" in head[:300]:
        return "arrays"
    return "series" if head.startswith(b"PAR1") or _looks_like_table(head) else "text"


def _looks_like_table(head: bytes) -> bool:
    """Most lines have the same number of separators, and over a third of their cells are numbers or times."""
    lines = [line for line in head.replace(b"\0", b"").decode("latin-1").splitlines()[1:-1] if line.strip()]
    for separator in "\t;|,":
        rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
        width = len(rows[len(rows) // 2]) if rows else 0
        full = [row for row in rows if len(row) == width > 1]
        numeric = sum(bool(_NUMERIC_CELL.fullmatch(cell)) for row in full for cell in row)
        if len(full) > 0.8 * len(rows) and 3 * numeric > width * len(full):
            return True
    return False


def read_data(settings: Settings) -> Data:
    """Each reader is imported when it is needed, since pandas takes a second."""
    if settings.task == "series":
        from tfdist_rnn.tasks.series_data import prepare_series, read_series_table

        return prepare_series(settings, read_series_table(settings))
    if settings.task == "arrays":
        from tfdist_rnn.tasks.array_data import read_array_data

        return read_array_data(settings)
    from tfdist_rnn.tasks.corpus import read_corpus

    return read_corpus(settings)


def describe(settings: Settings) -> dict[str, Any]:
    """How the data was read. A table needs no target for this."""
    from tfdist_rnn.tasks.array_data import read_array_data
    from tfdist_rnn.tasks.corpus import read_corpus
    from tfdist_rnn.tasks.series_data import read_series_table

    readers: dict[str, Any] = {"text": read_corpus, "series": read_series_table, "arrays": read_array_data}
    return readers[settings.task](settings).describe()
