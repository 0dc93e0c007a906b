"""Which reader a file's name calls for."""

from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid_grpo.data.csv_file import read_csv
from hybrid_grpo.data.json_file import read_json
from hybrid_grpo.data.parquet_file import read_parquet
from hybrid_grpo.data.row import Reading, Row

type FileReader = Callable[[Path, Reading], Iterator[Row]]

READERS: dict[str, FileReader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def reader_of(path: Path) -> FileReader | None:
    return READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
