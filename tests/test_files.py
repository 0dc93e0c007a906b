import os
from pathlib import Path

import pytest

from hybrid_grpo.errors import UserError
from hybrid_grpo.files import flush, read_lines, read_text

UNICODE_FORMS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# Statistical detectors misread or refuse each of these in some encoding.
AWKWARD_TEXTS = ["a", "café", "½", "5 €", "ÄÖÜ", "\x1b[1mé", "+AGE- ~{ab~}", "%PDF-1 é", "# coding: latin-1\né"]


def read(path, content):
    path.write_bytes(content)
    notices = []
    return "".join(read_lines(path, notices.append)), notices


@pytest.mark.parametrize("text", [*AWKWARD_TEXTS, "", "q,سلام", "a\n\u200bb", "a\n\ufeffb"])
def test_short_unicode_text_is_read_exactly_and_without_a_notice(tmp_path, text):
    for encoding in UNICODE_FORMS:
        assert read(tmp_path / "a.txt", text.encode(encoding)) == (text, []), encoding


@pytest.mark.parametrize("text", [*AWKWARD_TEXTS, "plain\n" * 100_000 + "café\nthé"], ids=lambda text: ascii(text[:12]))
def test_windows_1252_is_read_with_one_notice_wherever_its_first_accent_is(tmp_path, text):
    found, notices = read(tmp_path / "a.txt", text.encode("cp1252"))
    assert found == text and len(notices) == (0 if text.isascii() else 1)


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfa\ncaf\xe9", "a\n Привет".encode("cp1251"), "a\nb".encode("utf-16")[:-1]],
    ids=["marked as UTF-8", "another script", "truncated"],
)
def test_a_file_that_cannot_be_decoded_is_refused_with_the_fix(tmp_path, content):
    with pytest.raises(UserError, match=r"a.txt, line [12]: the file is not UTF-.* Save it as UTF-8"):
        read(tmp_path / "a.txt", content)


def test_a_pipe_is_read_in_one_pass():
    reader, writer = os.pipe()
    os.write(writer, "a\ncafé".encode("cp1252"))
    os.close(writer)
    try:
        assert list(read_lines(Path(f"/dev/fd/{reader}"), print)) == ["a\n", "café"]
    finally:
        os.close(reader)


def test_a_folder_that_cannot_be_flushed_is_no_error():
    flush(Path("/proc/self"))  # procfs answers EINVAL, as CIFS does


def test_a_line_that_mixes_utf_8_with_a_windows_byte_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_bytes("question\nCafé costs 5 €, it".encode() + b"\x92s said\n")
    with pytest.raises(UserError, match="line 2: the file is not UTF-8 text, nor Windows-1252"):
        read_text(tmp_path / "rows.csv")
