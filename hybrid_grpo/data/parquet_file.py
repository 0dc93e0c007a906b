"""Rows from Parquet, with the types that the file declares."""

from collections.abc import Iterator
from pathlib import Path

from hybrid_grpo.data.progress import progress
from hybrid_grpo.data.row import Reading, Row
from hybrid_grpo.runtime.errors import UserError, first_line

_ROWS_PER_BATCH = 64  # few, since one may be huge


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as raw, ParquetFile(raw, pre_buffer=False, buffer_size=2**20) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise UserError(f"{path} has two columns of one name, among {', '.join(names)}. Rename one.")
            batches = file.iter_batches(_ROWS_PER_BATCH, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, columns in enumerate(progress(path.name, rows, file.metadata.num_rows), start=1):
                yield Row(columns, f"{path}, row {number}")
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(
            f"{path} can't be read as Parquet ({first_line(error)}). Fetch or write it again, with no gzip round it."
        ) from error
