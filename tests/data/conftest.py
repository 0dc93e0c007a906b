import huggingface_hub
import pytest

from hybrid_grpo.errors import collect_notices


@pytest.fixture(autouse=True)
def offline_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def notices():
    """Every notice of the test so far."""
    with collect_notices() as collected:
        yield collected
