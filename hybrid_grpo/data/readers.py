"""Reads rows from CSV, TSV and Parquet files, and chooses the reader for a file."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from hybrid_grpo.data.json_reader import read_json
from hybrid_grpo.data.messages import turns_in
from hybrid_grpo.data.rows import Reading, Row, progress, size_of
from hybrid_grpo.errors import UserError, first_line, notify

HEADER_WITHIN = 50  # lines
_SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_DECIMAL_COMMA = re.compile(r"\s*-?\d[\d.\s]*,\d+\s*")
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)

_ROWS_PER_BATCH = 64  # few, since one may be huge

type FileReader = Callable[[Path, Reading], Iterator[Row]]


def read_csv(path: Path, reading: Reading) -> Iterator[Row]:
    """Read a CSV or TSV file, detecting its header line and its separator. Cells stay text."""
    csv.field_size_limit(sys.maxsize)  # --max_row_mb is the limit
    lines = reading.lines(path, newline="" if reading.keeps_line_endings else None)
    head: list[str] = []
    for line in islice(lines, HEADER_WITHIN):
        reading.check_size(size_of(line), f"{path}, line {len(head) + 1}")
        head.append(line)
    start, separator = _find_header(path, head, reading)
    records = _read_records(path, chain(head[start:], lines), start + 1, separator, reading)
    top, header = next(records, ("", []))
    names, cells, look_for_comma = _column_names(top, header), header, separator == ";"
    look_for_join = separator == "\t"  # such files are often written with no quoting
    for where, cells in records:
        if len(cells) != len(names):
            raise UserError(
                f"{where}: the row has {len(cells)} cells, and the header has {len(names)}. Give it one for each "
                f"column, with double quotes round any that holds a {_SEPARATORS[separator]} or a line break."
            )
        if cells == header or cells[0].startswith("\ufeff"):
            raise UserError(f"{where} repeats the header. Remove it, or name each of the joined files by itself.")
        if look_for_comma and (number := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
            look_for_comma = False
            notify(f"{where}: {number} stays text. If that is a decimal comma, rewards need a point.")
        if look_for_join and _are_whole_rows(cells):
            look_for_join = False
            notify(f"{where}: quotes join several full lines into one row. Remove them if stray.")
        named = zip(names, header, cells, strict=True)
        columns = {name: cell for name, written, cell in named if cell or written.strip()}
        chats = {name for name, cell in columns.items() if name.lower() in reading.names and _TURNS.match(cell)}
        yield Row(columns | {name: turns_in(columns[name], name, where) for name in chats}, where)
    if cells is not header and _TOTAL.fullmatch(cells[0]):
        notify(f"{where} starts with {cells[0]!r}, and is read as a row. Remove it if it is a sum.")


def _find_header(path: Path, head: Sequence[str], reading: Reading) -> tuple[int, str]:
    """Return the index of the first line that names an expected column, and the separator with which it does."""
    usual = "\t" if ".tsv" in path.name.lower() else ","
    filled = [index for index, line in enumerate(head) if line.strip()]

    def fit(line: str, separator: str) -> tuple[bool, int, bool]:
        cells = _filled_cells(line, separator)
        return any(cell.lower() in reading.names for cell in cells), len(cells), separator == usual

    fits = {index: max((fit(head[index], each), each) for each in _SEPARATORS) for index in filled}
    start = next((index for index, ((named, _, _), _) in fits.items() if named), None)
    below = next((index for index in filled if start is not None and index > start), None)
    if start in fits and below in fits and fits[start][0][1] == 1 < fits[below][0][1] and fits[below][0][0]:
        start = below  # the title is a column's name too
    if start is None:  # the rows will be refused, with the columns that the fullest line names
        start = max(fits, key=lambda index: min(fits[index][0][1], 2), default=0)
    if start not in fits:
        return 0, usual
    (_, width, _), separator = fits[start]
    if above := [index for index in filled if index < start and _filled_cells(head[index], separator)]:
        if above[-1] == start - 1 and len(_filled_cells(head[start - 1], separator)) >= width > 1:
            raise UserError(
                f"{path}, line {start + 1} looks like the header, but so does the line above it. "
                "Remove what stands above the header, or name the prompt's column with --prompt_column."
            )
        notify(f"{path}: line {start + 1} is the header, so the text above it is not read.")
    return start, separator


def _are_whole_rows(cells: Sequence[str]) -> bool:
    """Return whether each line of a multi-line record has a cell for every column."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)


def _filled_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _read_records(
    path: Path, lines: Iterable[str], first: int, separator: str, reading: Reading
) -> Iterator[tuple[str, list[str]]]:
    """Yield each non-empty record, with the line that it starts on."""
    lines, where, size = iter(lines), f"{path}, line {first}", 0
    header = next(lines, "")

    def measured() -> Iterator[str]:
        nonlocal size
        for line in chain([header], lines):
            cause = " A quote in it may be left open." if size else ""
            reading.check_size(size := size + size_of(line), where, cause)
            yield line

    # A space belongs to its cell, unless the header shows that this file has one after each separator.
    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield where, cells
            where, size = f"{path}, line {first + reader.line_num}", 0
    except csv.Error as error:
        raise UserError(
            f"{where}: a cell starts with a double quote, and doesn't end with one. "
            'Put quotes round the whole cell, and double each quote inside it: """Hi"" is short".'
        ) from error


def _column_names(where: str, header: Sequence[str]) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, start=1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{where}: the header has the column {twice[0]} twice. Rename one.")
    return names


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as raw, ParquetFile(raw, pre_buffer=False, buffer_size=2**20) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise UserError(f"{path} has two columns of one name, among {', '.join(names)}. Rename one.")
            batches = file.iter_batches(_ROWS_PER_BATCH, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, columns in enumerate(progress(path.name, rows, file.metadata.num_rows)):
                yield Row(columns, f"{path}, row {number}")
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(
            f"{path} can't be read as Parquet ({first_line(error)}). Fetch or write it again, with no gzip round it."
        ) from error


READERS: dict[str, FileReader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def reader_of(path: Path) -> FileReader | None:
    """Return the reader for a file's suffix, or None if there is none."""
    return READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
