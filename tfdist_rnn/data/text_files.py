"""Reads text as editors save it, into one form: NFC, with "\\n" line ends and no byte-order mark."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator

from tfdist_rnn.data.sources import Source
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger

MAX_BYTES = 2**32  # For a text that is wanted whole.
BLOCK_BYTES = 2**20

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, or a Word or Excel file; unpack it or save it as plain text or CSV",
    b"%PDF-": "a PDF; extract its text first",
    b"{\\rtf": "rich text (RTF); save it as plain text",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file; save it as plain text or CSV",
    b"\x93NUMPY": "one NumPy array; save x and y together with numpy.savez",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the real file",
}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_NOT_IN_CP1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


class TextFile:
    """A text of any length. Iterating gives it in pieces that end between lines or words wherever there are any."""

    def __init__(self, source: Source, encoding: str | None = None) -> None:
        self._source = source
        head = source.head(4096)
        for start, what in _NOT_TEXT.items():
            if head.startswith(start):
                raise InputError(f"{source.name} is {what}.")
        self.encoding = encoding or _encoding_of(source, head)
        try:
            "x".encode(self.encoding)
        except (LookupError, UnicodeError) as error:
            raise InputError(f"--encoding={encoding} is not a text encoding that Python knows.") from error

    def __iter__(self) -> Iterator[str]:
        name, empty = self._source.name, True
        for index, text in enumerate(map(clean, _at_boundaries(self._decoded()))):
            start = "" if index else text[:100_000]
            if "\0" in text or len(_CONTROL.findall(start)) > 0.02 * len(start):
                raise InputError(
                    f"{name} is not text: it holds binary data. If it is UTF-16 or UTF-32, name its --encoding."
                )
            empty = empty and not text.strip()
            yield text
        if empty:
            raise InputError(f"{name} is empty.")

    def whole(self) -> str:
        pieces, size = [], 0
        for piece in self:
            pieces.append(piece)
            size += len(piece)
            if size > MAX_BYTES:
                raise InputError(
                    f"{self._source.name} holds more than {MAX_BYTES // 2**30} GiB of text, which is the limit for "
                    "one file."
                )
        return "".join(pieces)

    def _decoded(self) -> Iterator[str]:
        encoding, line = self.encoding, 1
        try:
            for text in codecs.iterdecode(self._source.blocks(BLOCK_BYTES), encoding):
                yield text
                line += text.count("\n")
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{self._source.name} is not valid {'UTF-8' if encoding == 'utf-8' else encoding} text: line {line} "
                f"has the byte 0x{error.object[error.start]:02x}. If it is text, repair it or name its --encoding "
                "(such as cp1251 or shift_jis)."
            ) from error
        except UnicodeError as error:
            raise InputError(f"{self._source.name} is not {encoding} text: {error}. Check --encoding.") from error


def _encoding_of(source: Source, head: bytes) -> str:
    """Statistical detectors misread short Western texts and UTF-16 without a mark, so none is used."""
    unicode = json.detect_encoding(head).removesuffix("-sig")
    if unicode not in ("utf-8", "utf-16-le", "utf-16-be") or head.startswith(codecs.BOM_UTF8):
        return unicode
    # The first character alone does not show the byte order, but ASCII's zero bytes all fall on one side.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) * 10 <= max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return _utf8_or_western(source)


def _utf8_or_western(source: Source) -> str:
    """The whole file decides, since its first accent may come late."""
    size, valid, invalid, western = 0, 0, 0, "cp1252"
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for block in source.blocks(BLOCK_BYTES):
        size += len(block)
        text = decoder.decode(block)
        if not text.isascii():
            replaced = text.count("\ufffd") - block.count("\ufffd".encode())
            invalid += replaced
            valid += len(text) - len(text.encode("ascii", errors="ignore")) - replaced
            western = "latin-1" if _NOT_IN_CP1252.search(block) else western
    invalid += len(decoder.decode(b"", final=True))
    # Western text has a few accents among ASCII. Anything else is damaged UTF-8 or needs its encoding named.
    if not invalid or valid > invalid or invalid > 0.2 * size:
        return "utf-8"
    logger.warning("%s is not UTF-8, so it is read as Windows-1252 (Latin-1). --encoding changes that.", source.name)
    return western


def clean(text: str) -> str:
    """Byte-order marks are also dropped inside the text, where joining files leaves them."""
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text.removesuffix("\x1a"))


def _at_boundaries(pieces: Iterator[str]) -> Iterator[str]:
    """Cuts again, so that no cut parts a word, a letter from its accent, or the two halves of a line end."""
    text = ""
    for piece in pieces:
        if len(text) >= BLOCK_BYTES // 4:
            cut = text.rfind("\n") + 1 or text.rfind(" ") + 1 or _last_letter_start(text)
            yield text[:cut]
            text = text[cut:]
        text += piece
    yield text


def _last_letter_start(text: str) -> int:
    cut = len(text) - 1
    while cut > max(len(text) - 64, 0) and (text[cut - 1] == "\r" or unicodedata.combining(text[cut])):
        cut -= 1
    return cut
