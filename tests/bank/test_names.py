import unicodedata
from pathlib import PurePosixPath, PureWindowsPath

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tfdist_rnn.bank.names import is_plain, member_directories


@settings(max_examples=300)
@given(st.lists(st.text(st.sampled_from("aA./\\ _-~:\0é") | st.characters(), max_size=6), unique=True, max_size=8))
@example(["..", ".", "", "../up", "/etc", "a/b", "a_b", "A_B", "x" * 500, "x" * 501, "-rf", "C:\\x"])
def test_every_name_gets_a_plain_directory_of_its_own(names):
    directories = member_directories(names)
    assert len({unicodedata.normalize("NFKC", each).casefold() for each in directories}) == len(names)
    for each in directories:
        assert is_plain(each)
        assert PurePosixPath(each).parts == PureWindowsPath(each).parts == (each,)
        assert len(each.encode()) < 255


def test_ordinary_names_stay_as_they_are():
    assert member_directories(["0", "sensor-7", "Zürich", "v1.2"]) == ["0", "sensor-7", "Zürich", "v1.2"]
