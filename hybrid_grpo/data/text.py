"""Text files as editors and shells save them."""

import codecs
from pathlib import Path

from hybrid_grpo.runtime.errors import UserError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with \\n for every line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path and its permissions.") from error
    encoding = next((name for name, marks in _MARKED_ENCODINGS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8.") from error
    if "\0" in text:  # UTF-16 with no mark passes for UTF-8
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: found a zero byte, so this is not UTF-8 text. Save the file as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
