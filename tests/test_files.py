from pathlib import Path

from hybrid_grpo.files import flush


def test_a_folder_that_cannot_be_flushed_is_no_error():
    flush(Path("/proc/self"))  # procfs answers EINVAL, as CIFS does
