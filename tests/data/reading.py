from pathlib import Path

from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.load import DatasetReader, DatasetSpec


def read(name, content=None, **flags):
    """The file's rows and the notices, after `content` is written to it."""
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    reader = DatasetReader(DataSettings(**flags))
    rows = [row for _, row in reader.read(DatasetSpec.parse("--dataset", name)).rows]
    return rows, reader.finish()
