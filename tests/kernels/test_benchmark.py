import json

import pytest
import torch

from benchmarks.loss_kernels import main


def test_tiny_run_reports_every_method_and_its_error(tmp_path):
    main(["--tiny", "--json", str(tmp_path / "results.json")])
    trainable, frozen = (result["methods"] for result in json.loads((tmp_path / "results.json").read_text())["results"])
    assert list(trainable) == list(frozen) == ["gemms", "eager", "sweep"]
    errors = trainable["sweep"]["errors"]
    assert errors["logprobs"] < 1e-5 < trainable["eager"]["errors"]["logprobs"]
    assert errors["hidden_grad"] < 1e-2 and errors["weight_grad"] < 1e-2
    assert "weight_grad" not in frozen["sweep"]["errors"]


def test_full_run_without_a_gpu_points_to_tiny(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main([])
    assert "pass --tiny" in capsys.readouterr().err
