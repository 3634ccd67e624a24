"""A corpus as people save it gives the clean file's tokens, or a message that names the cause."""

import bz2
import gzip
import lzma
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdist_rnn import InputError
from tfdist_rnn.cli import train
from tfdist_rnn.data import text_files
from tfdist_rnn.tasks.text.reading import read

TEXT = "The café opened at nine, and <unk> came.\nShe waited; it rained again.\n\nOn 3 May it closed.\n" * 4
FORMS = {
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "CRLF converted twice": TEXT.replace("\n", "\r\r\n").encode(),
    "no last line end": TEXT.rstrip().encode(),
    "blank lines at the end": (TEXT + "\n\n").encode(),
    "DOS end mark": (TEXT + "\x1a").encode(),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
    "joined files with marks": TEXT.replace("She", "\ufeffShe").encode(),
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")},
    **{module.__name__: module.compress(TEXT.encode()) for module in (gzip, bz2, lzma)},
}


def corpus(data, *flags):
    settings = train.parse([f"--data={data}", "--task=text", "--describe", "--valid_fraction=0", *flags])
    return read(settings.data, settings.own)


def text_of(data, *flags):
    found = corpus(data, *flags)
    return found.vocabulary.decode(found.train)


@pytest.fixture
def write(tmp_path):
    def write(content, name="corpus.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("tokens", ["char", "word"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_text(write, form, tokens):
    assert text_of(write(FORMS[form]), f"--tokens={tokens}") == TEXT


@pytest.mark.parametrize("space", ["  ", "\t", "\u00a0"])
def test_words_ignore_how_they_are_spaced(write, space):
    assert text_of(write(TEXT.replace(" ", space).replace("\n", f"{space}\n")), "--tokens=word") == TEXT


def test_several_files_in_natural_order_without_litter(write, tmp_path):
    parts = [write(text, f"book/part{number}.txt") for number, text in ((2, "one\n"), (10, "two"), (11, "three\n"))]
    write(b"\0\0", "book/.DS_Store")
    for data in (tmp_path / "book", tmp_path / "book/*.txt", ",".join(map(str, parts))):
        assert text_of(data) == "one\ntwo\nthree\n"


def test_another_encoding_is_asked_for_and_then_read(write):
    path = write("Привет, мир\n".encode("cp1251"))
    with pytest.raises(InputError, match="--encoding"):
        corpus(path)
    assert text_of(path, "--encoding=cp1251") == "Привет, мир\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"%PDF-1.7", "a PDF"),
        (b"{\\rtf1", "rich text"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (TEXT.encode() + b"\0", "binary data"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-20], "damaged or incomplete"),
        (TEXT.encode() + b"\xff", "line 17 has the byte 0xff"),
    ],
)
def test_what_is_not_text_is_named(write, content, message):
    with pytest.raises(InputError, match=message):
        corpus(write(content))


def test_the_vocabulary_comes_from_the_training_part(write):
    found = corpus(write("a b " * 50 + "zebra"), "--tokens=word", "--valid_fraction=0.02")
    assert (found.vocabulary.tokens, found.valid.tolist()) == (["<unk>", "a", "b"], [0, 0])


@given(st.lists(st.sampled_from(["ab", " ", "\r\n", "\n", "e\u0301", "語"]), max_size=60), st.integers(4, 16))
def test_blocks_may_end_anywhere(tmp_path_factory, pieces, block):
    path = tmp_path_factory.mktemp("blocks") / "corpus.txt"
    text = "x" + "".join(pieces) + "y\n"
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_BYTES", block)
        assert text_of(path) == unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
