"""`hybrid-grpo doctor` passes on a sound machine under every launcher, and finds each fault that is put in its way."""

import multiprocessing
import os
import re
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hybrid_grpo.doctor.checks import CHECKS, CheckResult
from hybrid_grpo.doctor.comparison import LIMITS, against_run
from hybrid_grpo.doctor.kernels import check_kernels
from hybrid_grpo_kernels import rope, swiglu
from hybrid_grpo_kernels.backend import launch
from tests.cli.test_launchers import MEETING, enter_private_network, run
from tests.support.command import hybrid_grpo, run_here
from tests.support.ranks import in_fresh_process

COLLECTIVES = ["all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast", "send and receive"]


def lines(output, verdict, check):
    return re.findall(rf"^{verdict} +{check}  +(.*)", output, re.MULTILINE)


def failed(output):
    return [check for check in CHECKS if lines(output, "FAILED", check)]


def only(*names):
    for name in CHECKS.keys() - names:
        del CHECKS[name]


def test_two_ranks_pass_and_leave_nothing_behind(tmp_path):
    outcome = hybrid_grpo(["doctor", "--output_dir", tmp_path], NPROC_PER_NODE="2")
    assert outcome.status == 0 and outcome.output.endswith("No check failed.\n"), outcome.output
    assert [line.partition(":")[0] for line in lines(outcome.output, "ok", "collectives")] == COLLECTIVES
    assert lines(outcome.output, "ok", "training") == [
        "2 steps of LoRA in bfloat16 on TP 2 with SP x PP 1 x DP 1; vLLM at TP 2, shared weights, sleep level 1"
    ]
    assert "has no CUDA graphs" in lines(outcome.output, "note", "training")[0]
    assert lines(outcome.output, "ok", "comparison")[0].startswith("against transformers")
    assert not list(tmp_path.iterdir())


def on_two_nodes(words, first, second, checks):
    enter_private_network()
    only(*checks)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(run_here, [words] * 2, [first, second]))


def test_two_nodes_pass_together_and_the_first_speaks(tmp_path):
    nodes = [MEETING | {"NNODES": "2", "NODE_RANK": str(index)} for index in range(2)]
    first, second = in_fresh_process(on_two_nodes, ["doctor", "--output_dir", str(tmp_path)], *nodes, list(CHECKS))
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "TP 1 x PP 1 x DP 2" in first.output and "training" not in second.output


def test_sruns_tasks_all_fail_when_they_have_different_folders(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0", "TMPDIR": str(tmp_path)}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "HOME": str(tmp_path / rank)} for rank in "01"]
    (tmp_path / "0").mkdir()
    first, second = in_fresh_process(on_two_nodes, ["doctor", "--output_dir", "~"], *tasks, ["ranks", "disk"])
    assert (first.status, second.status) == (1, 1), first.output + second.output
    assert lines(first.output, "FAILED", "disk") == [f"{tmp_path / '1'} is not the folder that rank 0 sees [rank 1]"]


def test_under_torchrun_a_failed_check_skips_only_those_that_need_it(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, "-m", "hybrid_grpo", "doctor", "--output_dir", tmp_path / "absent"]
    result = run(command, tmp_path, private_network=True, TMPDIR=str(tmp_path))
    assert result.returncode == 1 and failed(result.stdout) == ["disk"], result.stdout
    assert len(lines(result.stdout, "ok", "collectives")) == len(COLLECTIVES)
    assert lines(result.stdout, "skipped", "job") == ["it needs disk to pass"]


def with_faults(folder):
    """The ranks are forked, and so inherit them."""
    from hybrid_grpo.doctor import collectives, kernels, system
    from hybrid_grpo.parallel.model import layers as linears

    (older := folder / "site/megatron_core-0.1.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Name: megatron-core\nVersion: 0.1\n")
    sys.path.insert(0, str(older.parent))
    system.node_memory = lambda: os.kill(os.getpid(), signal.SIGSEGV) if os.environ["RANK"] == "1" else 1
    attention, accumulate = kernels.packed_attention, linears._accumulate
    kernels.packed_attention = lambda *inputs: attention(*inputs) * (1 + 1e-3 * int(os.environ["RANK"]))
    collectives.dist = SimpleNamespace(**vars(torch.distributed) | {"all_to_all_single": torch.Tensor.copy_})
    linears._accumulate = lambda inputs, output_grad, total: accumulate(inputs, 0.98 * output_grad, total)
    return run_here(["doctor", "--output_dir", str(folder), "--torch_dtype", "float32"], {"NPROC_PER_NODE": "2"})


def test_each_fault_is_found_with_what_to_do_and_the_other_checks_still_run(tmp_path):
    outcome = in_fresh_process(with_faults, tmp_path)
    output, faulty = outcome.output, ["versions", "memory", "kernels", "collectives", "comparison"]
    assert outcome.status == 1 and failed(output) == faulty, output
    assert output.count("what to do") == len(faulty) and 'pip install "megatron-core==' in output
    assert lines(output, "FAILED", "memory") == ["killed by SIGSEGV [rank 1]"]
    assert re.fullmatch(r"attention .*\(over .*\[rank 1]", *lines(output, "FAILED", "kernels"))
    assert lines(output, "FAILED", "collectives") == ["all-to-all delivered wrong values"]
    assert re.search(r"update \S+ \(over", *lines(output, "FAILED", "comparison"))

    # The comparison of two kinds of layers: the same first step, here without the fault.
    (kept,) = tmp_path.glob("doctor-*/run")
    again = tmp_path / "again"
    words = ["train", "--config", kept / "args.json", "--output_dir", again, "--max_steps", 1]
    assert hybrid_grpo(words, NPROC_PER_NODE="2").status == 0
    assert against_run(again, again) == {"gradient norm": 0, "update": 0}
    assert against_run(kept, again)["update"] > LIMITS["float32"]["update"]


@pytest.mark.parametrize(("module", "name"), [(swiglu, "SwiGLU"), (rope, "rotary")], ids=["SwiGLU", "rotary"])
def test_a_layers_triton_kernel_that_is_slightly_wrong_is_found(monkeypatch, module, name):
    def launch_askew(kernel, grid, first, second, result, *rest, **options):
        launch(kernel, grid, first, second, result, *rest, **options)
        result.mul_(1.001)

    monkeypatch.setattr(module, "launch", launch_askew)
    findings = check_kernels(SimpleNamespace(world=SimpleNamespace(device=torch.device("cpu"))))
    (failure,) = (each.text for each in findings if each.verdict != "ok")
    assert re.findall(r"(\w+) 1e-03 \(over", failure) == [name]


def with_a_hang():
    from hybrid_grpo.doctor import system

    only("memory", "ranks")
    system.node_memory = lambda: time.sleep(3600 * int(os.environ["RANK"])) or 1
    return run_here(["doctor", "--check_timeout", "8"], {"NPROC_PER_NODE": "2"})


def test_a_rank_that_hangs_is_named_and_replaced():
    outcome = in_fresh_process(with_a_hang)
    assert lines(outcome.output, "FAILED", "memory") == ["no end after 8 s (--check_timeout) [rank 1]"], outcome.output
    assert outcome.status == 1 and lines(outcome.output, "ok", "ranks")


def test_nan_is_over_every_limit():
    assert CheckResult.of_errors("run", {"update": float("nan")}, {"update": 1.0}).verdict == "FAILED"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_visible_gpus_pass_with_transformer_engines_layers_too_where_it_is_installed(tmp_path, dtype):
    pytest.importorskip("vllm")
    outcome = hybrid_grpo(["doctor", "--output_dir", tmp_path, "--torch_dtype", dtype])
    assert outcome.status == 0 and lines(outcome.output, "ok", "GPUs"), outcome.output
    assert "shared weights, compilation and CUDA graphs, sleep level 1" in outcome.output
    has_engine = re.search(r"Transformer Engine \S+ is active", outcome.output)
    assert ("against the local layers" in outcome.output) == bool(has_engine)
