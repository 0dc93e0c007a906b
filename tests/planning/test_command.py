import json
from pathlib import Path

import pytest

from benchmarks.rehearsal_cases import RECIPE_CASES, published_config
from hybrid_grpo.cli.main import main
from tests.planning.published import LLAMA_70B, QWEN_30B_A3B, QWEN_72B, QWEN_72B_PARAMETERS, write_config
from tests.support.tiny import tiny_tokenizer

LAUNCH = Path(__file__).parents[2] / "launch"
LENGTHS = ["--max_length", "2048", "--max_completion_length", "2048"]
SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "vllm_tensor_parallel_size")


@pytest.fixture
def qwen(tmp_path):
    return write_config(tmp_path / "qwen", QWEN_72B)


@pytest.fixture
def command(capsys):
    def run(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(("model", "family"), [(QWEN_72B, "qwen2"), (LLAMA_70B, "llama")], ids=["qwen", "llama"])
def test_a_plan_needs_only_the_config(tmp_path, command, model, family):
    folder = write_config(tmp_path, model, family)
    status, out, err = command("plan", "--model", folder, "--tuner_type", "lora", "--gpus", 4, *LENGTHS, "--json")
    plan = json.loads(out)
    assert (status, err) == (0, "") and plan["fits"] and plan["shared_weights"]
    assert plan["weights_gib"] < 35 < plan["peak_gib"]["training"] < 76 and plan["kv_cache_tokens"] >= 350_000


def test_the_tables_columns_add_up_and_it_states_host_ram_and_disk(command, qwen):
    status, out, err = command("plan", "--model", qwen, "--tuner_type", "full", "--gpus", 8)
    assert status == 0 and "prompts of up to 2,048 tokens" in err
    header, *parts, peak, _ = out.split("\n\n")[1].splitlines()
    assert header.split()[3:] == ["start-up", "sampling", "reference", "training"]
    columns = zip(*([float(cell.replace("-", "0")) for cell in row.split()[-4:]] for row in parts), strict=True)
    assert [sum(column) for column in columns] == pytest.approx([float(cell) for cell in peak.split()[1:]], abs=0.3)
    assert "GiB of RAM per node" in out and f"{14 * QWEN_72B_PARAMETERS / 2**30:.1f} GiB per checkpoint" in out


def test_a_plan_shows_its_estimated_time_and_the_layouts_that_come_next(command, qwen):
    words = ["plan", "--model", qwen, "--tuner_type", "lora", "--gpus", 8, "--gpu", "a100", *LENGTHS]
    plan, text = json.loads(command(*words, "--json")[1]), command(*words)[1]
    seconds = plan["estimated_step_seconds"]
    assert sum(plan["estimated_seconds"].values()) == pytest.approx(seconds, abs=0.05) and plan["gpu"] == "A100"
    assert f"step     an estimated {seconds:.0f} s on A100 GPUs (sampling " in text and "8 x 79 GiB" in text
    layouts = {tuple(each["flags"][name] for name in SIZES) for each in (plan, *plan["runners_up"])}
    assert len(layouts) == 4 and f"next     {plan['runners_up'][0]['estimated_step_seconds']:.0f} s: TP " in text


def test_what_cannot_fit_exits_with_2_and_still_prints_its_figures(command, qwen):
    status, out, err = command("plan", "--model", qwen, "--tuner_type", "full", "--gpus", 4, *LENGTHS, "--json", "true")
    assert status == 2 and not json.loads(out)["fits"] and "--tuner_type lora" in err


def test_a_plan_needs_to_know_of_gpus(command, qwen, monkeypatch):
    assert "--gpus is required" in command("plan", "--model", qwen)[2]
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert "4 x 80 GiB" in command("plan", "--model", qwen, "--tuner_type", "lora")[1]


@pytest.mark.parametrize(
    ("recipe", "gpus", "sizes", "adam_on_host"),
    [
        ("lora-4gpu", 4, [4, 1, 4], False),
        ("lora-8gpu-32k", 8, [8, 1, 8], False),
        ("full-8gpu", 8, [8, 1, 8], True),
        ("full-32gpu-16k", 32, [4, 4, 8], False),
    ],
)
def test_the_recipes_fit_as_they_say_on_cards_that_report_79_gib(command, qwen, recipe, gpus, sizes, adam_on_host):
    config = LAUNCH / f"qwen2.5-72b-{recipe}.yaml"
    status, out, _ = command(
        "plan", "--config", config, "--model", qwen, "--gpus", gpus, "--gpu_memory_gb", 79, "--json"
    )
    flags = json.loads(out)["flags"]
    assert status == 0 and [flags[name] for name in SIZES] == sizes and flags["offload_optimizer"] == adam_on_host


@pytest.mark.parametrize(("recipe", "weights_gib"), [*zip(RECIPE_CASES, (35.2, 32.2, 54.9), strict=True)])
def test_the_recipes_for_the_fewest_gpus_share_one_copy_and_are_the_rehearsed_jobs(
    tmp_path, command, recipe, weights_gib
):
    case = RECIPE_CASES[recipe]
    published_config(case.model).save_pretrained(tmp_path)
    words = ["--config", LAUNCH / f"{recipe}.yaml", "--model", tmp_path, "--gpus", case.ranks, "--gpu", "H100"]
    status, out, _ = command("plan", *words, "--json")
    plan = json.loads(out)
    assert status == 0 and plan["shared_weights"] and plan["weights_gib"] == pytest.approx(weights_gib, abs=0.2)
    assert plan["kv_cache_tokens"] >= (150_000 if case.ranks > 1 else 100_000)
    names = *SIZES, "expert_model_parallel_size", "gradient_checkpointing", "micro_batch_tokens"
    assert [plan["flags"][name] for name in names] == [case.tp, 1, case.tp, case.ep, case.recompute, case.row_tokens]


def test_a_refusal_offers_fp8_for_a_frozen_base(command, qwen):
    status, _, err = command("plan", "--model", qwen, "--tuner_type", "lora", "--gpus", 2, *LENGTHS)
    assert status == 2 and "  - --quant_method fp8" in err


def test_the_recipe_for_experts_divides_them_among_a_nodes_gpus_and_keeps_adam_there(tmp_path, command):
    model, config = write_config(tmp_path, QWEN_30B_A3B, "qwen3_moe"), LAUNCH / "qwen3-30b-a3b-full-8gpu.yaml"
    status, out, _ = command("plan", "--config", config, "--model", model, "--gpus", 8, "--gpu_memory_gb", 79)
    assert status == 0 and ", EP 8\n" in out and "--offload_optimizer false" in out and "one copy" in out


@pytest.mark.parametrize(
    ("model", "recipe", "gpus", "layout", "state_mib"),
    [
        ("Qwen3.5-9B", "qwen3.5-9b-lora-1gpu", 1, "TP 1 x PP 1 x DP 1", 49.1),
        ("Qwen3.5-27B", "qwen3.5-27b-full-8gpu", 8, "TP 8 x PP 1 x DP 1", 147),
        ("Qwen3.5-35B-A3B", "qwen3.5-35b-a3b-lora-4gpu", 4, ", EP 4", 61.4),
        ("Qwen3.5-122B-A10B", "qwen3.5-35b-a3b-lora-4gpu", 8, ", EP 8", 147),
    ],
)
def test_the_recipes_with_recurrent_states_fit(tmp_path, command, model, recipe, gpus, layout, state_mib):
    published_config(model).save_pretrained(tmp_path)
    config = LAUNCH / f"{recipe}.yaml"
    status, out, _ = command("plan", "--config", config, "--model", tmp_path, "--gpus", gpus, "--gpu_memory_gb", 79)
    assert status == 0 and f"{layout}\n" in out and "--offload_optimizer false" in out
    assert f"recurrent state is {state_mib} MiB" in out


def test_a_dry_run_plans_a_deepspeed_command_for_its_data_and_refuses_what_cannot_fit(tmp_path, command, qwen):
    tiny_tokenizer().save_pretrained(qwen)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "x" * 100}) + "\n")
    words = ["rlhf", "--model", qwen, "--dataset", tmp_path / "rows.jsonl", "--reward_funcs", "format", "--dry_run"]
    words += ["--gpus", 4, "--deepspeed", "zero3", "--use_vllm", "--output_dir", tmp_path / "run"]
    status, out, err = command(*words, "--tuner_type", "lora")
    chosen = json.loads(out)
    assert status == 0 and [chosen[name] for name in SIZES] == [4, 1, 4] and not chosen["offload_model"]
    assert chosen["vllm_max_model_len"] == 1024 and chosen["torch_dtype"] == "bfloat16"
    assert "an estimated" in err and "one copy" in err and "--tensor_model_parallel_size 4" in err
    status, out, err = command(*words, "--tuner_type", "full")
    assert (status, out) == (2, "") and "doesn't fit on 4 x 80 GiB" in err
