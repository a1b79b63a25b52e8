"""The files that kvattn advise takes as its text."""

import pytest

from kvattn._advise import AdviceError
from kvattn._advise.text import read_text

WORDS = "It is open all day.\nA café in Zürich sells crème brûlée.\n" * 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n  \n"])
def test_utf8_is_read_however_it_was_saved(tmp_path, encoding, newline, ending):
    words = WORDS + "“Привет”, 你好 🙂"
    (tmp_path / "text").write_text(words + ending, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text") == words


def test_accents_saved_apart_are_joined(tmp_path):
    (tmp_path / "text").write_text("cafe\u0301", encoding="utf-8")
    assert read_text(tmp_path / "text") == "caf\u00e9"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WORDS.encode("latin-1"), "line 2 has the byte 0xe9"),
        ("One\r\nTwo\r\n“Three”".encode("cp1252"), "line 3 has the byte 0x93"),
        (WORDS.replace("\n", "\r").encode("mac-roman"), "line 2 has the byte 0x8e"),
        (WORDS.encode("utf-8-sig") + WORDS.encode("latin-1"), "line 42 has the byte 0xe9"),
        (WORDS.encode("utf-16"), "line 1 has the byte 0xff"),
        ("Only ASCII.\n".encode("utf-16-le"), "NUL bytes, as UTF-16"),
        ("Only ASCII.\n".encode("utf-16-be"), "NUL bytes, as UTF-16"),
        ("Only ASCII.\n".encode("utf-32-le"), "NUL bytes"),
    ],
    ids=["latin-1", "cp1252", "mac-roman", "mixed", "utf-16", "16-le", "16-be", "32-le"],
)
def test_anything_else_is_refused_with_the_cause_and_the_cure(tmp_path, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(AdviceError, match=f"text is not UTF-8.*{cause}.*Save it as UTF-8"):
        read_text(tmp_path / "text")
