import os
from pathlib import Path

ROOT = Path(__file__).parent.parent

# Set before torch is imported. Child processes inherit all of it.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])),
)

import pytest  # noqa: E402
import torch  # noqa: E402


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    """Tests marked gpu need one. The others' child processes see none, as they start more ranks than there are GPUs."""
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
