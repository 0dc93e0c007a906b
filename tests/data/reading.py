from pathlib import Path

from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.load import DatasetReader, DatasetSpec
from hybrid_grpo.errors import collect_notices


def read(name, content=None, **flags):
    """The file's rows and the notices, after `content` is written to it."""
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    reader = DatasetReader(DataSettings(**flags))
    with collect_notices() as notices:
        rows = [row for _, row in reader.read(DatasetSpec.parse("--dataset", name)).rows]
        reader.finish()
    return rows, notices
