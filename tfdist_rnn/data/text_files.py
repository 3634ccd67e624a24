"""Reads text as editors save it, into one form: NFC, with "\\n" line ends and no byte-order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any

from tfdist_rnn import storage
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger

MAX_BYTES = 2**32

_UNPACKERS: list[tuple[bytes, Callable[..., Any]]] = [
    (rb"\x1f\x8b\x08", gzip.open),
    (rb"BZh[1-9]1AY&SY", bz2.open),
    (rb"\xfd7zXZ\x00", lzma.open),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, or a Word or Excel file; unpack it or save it as plain text",
    b"%PDF-": "a PDF; extract its text first",
    b"{\\rtf": "rich text (RTF); save it as plain text",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the real file",
}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: str, encoding: str | None = None) -> str:
    """A file's text. It may be compressed with gzip, bzip2 or xz."""
    data = _read_bytes(path)
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path} is {what}.")
    text = clean(_decode(path, data, encoding))
    if "\0" in text or len(_CONTROL.findall(text[:100_000])) > 0.02 * min(len(text), 100_000):
        raise InputError(f"{path} is not text: it holds binary data. If it is UTF-16 or UTF-32, name its --encoding.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def clean(text: str) -> str:
    """Byte-order marks are also dropped inside the text, where joining files leaves them."""
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text.removesuffix("\x1a"))


def _read_bytes(path: str) -> bytes:
    try:
        data = storage.read_bytes(storage.normalise(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    for signature, unpack in _UNPACKERS:
        if re.match(signature, data):
            try:
                with unpack(io.BytesIO(data)) as file:
                    data = b"".join(iter(lambda: file.read(2**24) if file.tell() <= MAX_BYTES else b"", b""))
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise InputError(f"{path} is a damaged or incomplete archive: {error}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES // 2**30} GiB of text, which is the limit for one file.")
    return data


def _decode(path: str, data: bytes, encoding: str | None) -> str:
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    try:
        return data.decode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"--encoding={encoding} is not a text encoding that Python knows.") from error
    except UnicodeDecodeError as error:
        lenient = data.decode("utf-8", errors="replace")
        invalid = lenient.count("\ufffd")
        valid = len(lenient) - len(lenient.encode("ascii", errors="ignore")) - invalid
        # Western text has a few accents among ASCII. Anything else is damaged UTF-8 or needs its encoding named.
        if encoding or valid > invalid or invalid > 0.2 * len(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path} is not valid {encoding or 'UTF-8'} text: line {line} has the byte 0x{data[error.start]:02x}. "
                "If it is text, repair it or name its --encoding (such as cp1251 or shift_jis)."
            ) from error
    logger.warning("%s is not UTF-8, so it is read as Windows-1252 (Latin-1). --encoding changes that.", path)
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _unmarked_utf16(data: bytes) -> str | None:
    """In UTF-16, ASCII's zero bytes all fall on one side."""
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 20 and min(even, odd) * 10 <= max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
