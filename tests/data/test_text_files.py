"""Bytes into text. The oracle is the string that was encoded."""

import bz2
import gzip
import io
import lzma
import os
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdist_rnn import InputError
from tfdist_rnn.data.sources import Source, expand
from tfdist_rnn.data.text_files import BLOCK_BYTES, TextFile
from tfdist_rnn.tasks.arrays.files import read_arrays

MARKED = [(encoding, "\ufeff") for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
UNMARKED = [(encoding, "") for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
# Statistical detectors misread or refuse each of these in some encoding.
LATIN_1 = ["x", "café\n", "BMI,°C\n1,2\n", "ID3,x\n1,é\n", "a +AGE- b ~{ab~} c\n", "# coding: koi8-r\ncafé\n"]
WINDOWS_1252 = ["Größe;Preis\n1;2 €\n", "“Hi,” she said to the baker…\n", "Er sagte: „groß“, und ging über den Hof.\n"]
OTHER_SCRIPTS = ["Привет, мир\n", "\u3000日本語 and more English than 語\n", "😀 is a smiling face\n"]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
TEXT = "The café opened at nine.\nIt rained.\n"


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="file"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return saved


def text_of(path):
    return TextFile(Source(path)).whole()


@pytest.mark.parametrize(("encoding", "mark"), MARKED + UNMARKED)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_unicode(saved, encoding, mark, line_end):
    for text in LATIN_1 + WINDOWS_1252 + OTHER_SCRIPTS:
        assert text_of(saved((mark + text.replace("\n", line_end)).encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf32_without_a_mark(saved, encoding):
    for text in LATIN_1:
        assert text_of(saved(text.encode(encoding))) == text


@pytest.mark.parametrize("text", LATIN_1 + WINDOWS_1252)
def test_windows_1252_is_read_with_a_warning(saved, capsys, text):
    assert text_of(saved(text.encode("cp1252"))) == text
    assert ("Windows-1252" in capsys.readouterr().err) != text.isascii()


def test_a_byte_that_windows_1252_lacks_makes_it_latin_1(saved):
    text = "a café with \x80 and \x81 in its long name\n"
    assert text_of(saved(text.encode("latin-1"))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [-1, 0, 9])
def test_the_first_accent_may_come_late(saved, encoding, offset):
    text = ("word " * BLOCK_BYTES)[: 3 * BLOCK_BYTES + offset] + "é and €\n"
    assert text_of(saved(text.encode(encoding))) == text


@pytest.mark.parametrize("suffix", ["", ".txt", *(f".{name}" for name in COMPRESSORS)])
@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS.values()], ids=["plain", *COMPRESSORS])
def test_the_content_decides_the_compression_and_not_the_name(saved, compress, suffix):
    assert text_of(saved(compress(TEXT.encode("cp1252")), f"file{suffix}")) == TEXT


def test_a_text_may_begin_as_bzip2_does(saved):
    assert text_of(saved(b"BZh9,load\n1,2\n")) == "BZh9,load\n1,2\n"


@pytest.mark.parametrize("name", COMPRESSORS)
def test_joined_archives_are_read_whole(saved, name):
    assert text_of(saved(COMPRESSORS[name](TEXT.encode()) * 2)) == TEXT * 2


def test_zstandard(saved):
    one_raw_block = b"\x28\xb5\x2f\xfd\x20\x03\x19\x00\x00ab\n"
    assert text_of(saved(one_raw_block)) == "ab\n"


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:12] + b"\xff" * 9 + data[21:]], ids=["cut", "changed"]
)
def test_a_damaged_archive_is_named(saved, name, damage):
    with pytest.raises(InputError, match="damaged or incomplete"):
        text_of(saved(damage(COMPRESSORS[name](TEXT.encode()))))


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_file_can_be_read_out_of_order(saved, name):
    """A zip archive has its index at the end."""
    x, archive = np.random.default_rng(0).normal(size=(40, 50, 30)), io.BytesIO()
    np.savez(archive, x=x, y=x[:, 0])
    arrays = read_arrays(saved(COMPRESSORS[name](archive.getvalue())))
    np.testing.assert_array_equal(arrays["x"], x)
    np.testing.assert_array_equal(arrays["y"], x[:, 0])


def test_a_compressed_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(gzip.compress(TEXT.encode()))
        assert text_of(f"/dev/fd/{reader}") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_memory_does_not_grow_with_the_file(saved, encoding):
    def peak(blocks):
        text = TEXT * (blocks * BLOCK_BYTES // len(TEXT))
        path = saved(gzip.compress(text.encode(encoding), 1))
        tracemalloc.start()
        try:
            assert sum(map(len, TextFile(Source(path)))) == len(text)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(4) + 2 * BLOCK_BYTES


@given(st.sets(st.text("aBf_ -0129éß²\u0663語", min_size=1, max_size=5), min_size=2, max_size=8))
def test_files_sort_by_their_numbers_and_otherwise_by_code_point(tmp_path_factory, names):
    """Another order would be another corpus, on which a saved run cannot resume."""

    def key(path):
        return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", path))]

    directory = tmp_path_factory.mktemp("order")
    for name in names:
        (directory / name).write_text("x")
    assert list(map(key, expand(str(directory)))) == sorted(key(str(path)) for path in directory.iterdir())
