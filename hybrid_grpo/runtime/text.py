"""Text files as editors and shells save them."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from hybrid_grpo.runtime.errors import UserError


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """With no byte-order mark, and \\n for every line ending. A line of over `longest` characters comes in pieces."""
    line = 1
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            while piece := text.readline(longest):
                if "\0" in piece:
                    raise UserError(f"{path}, line {line}: found a zero byte, so this is not text. Save it as UTF-8.")
                yield piece
                line += piece.endswith("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UserError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text, and the file doesn't say what the byte "
            f"0x{error.object[error.start]:02X} stands for. Save it as UTF-8 (in Excel, as CSV UTF-8), or convert "
            "it: from Windows-1252, with `iconv -f cp1252 -t utf-8`."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}, line {line}: not a whole gzip file ({error}). Fetch or pack it again.") from error
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path and its permissions.") from error
