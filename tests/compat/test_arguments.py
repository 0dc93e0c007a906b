"""What a TRL script's arguments become. The expected defaults are those of TRL 1.20."""

import copy
import dataclasses
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hybrid_grpo import GRPOConfig, GRPOTrainer
from hybrid_grpo.errors import UserError, collect_notices
from tests.support.rewards import checksum
from tests.support.tiny import tiny_config

ROWS = [{"prompt": f"Row {i}"} for i in range(10)]
MODE, LIMIT = "rollout_importance_sampling_mode", "rollout_importance_sampling_threshold"


def trainer(config=None, /, **arguments):
    usual = {"model": "org/model", "reward_funcs": checksum, "train_dataset": ROWS}
    return GRPOTrainer(**usual | {"args": GRPOConfig(**config or {})} | arguments)


def translated(config=None, /, **arguments):
    with collect_notices() as notices:
        settings, _ = trainer(config, **arguments)._script().translated(None)
    return settings.flat(), notices


def tiny(kind=AutoModelForCausalLM, **changes):
    return kind.from_config(tiny_config(num_hidden_layers=1, **changes))


def test_the_package_and_its_help_import_no_torch():
    code = "import sys, hybrid_grpo.cli.main as cli; cli.main(['--help']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {"loss_type": "dapo", "beta": 0, "temperature": 1, "tuner_type": "full", "learning_rate": 1e-6}),
        ({}, {"lr_scheduler_type": "linear", "adam_beta2": 0.999, "weight_decay": 0, "report_to": ["none"]}),
        ({}, {"per_device_train_batch_size": 8, "logging_steps": 10, "use_vllm": False, MODE: None}),
        ({"beta": 0.1}, {"use_bias_correction_kl": True}),
        ({"beta": 0.1, "use_bias_correction_kl": False}, {"use_bias_correction_kl": False}),
        ({"use_vllm": True}, {MODE: "sequence_product_mask", LIMIT: 3}),
        ({"use_vllm": True, "vllm_importance_sampling_correction": False}, {MODE: "none"}),
        (
            {"use_vllm": True, "vllm_importance_sampling_mode": "sequence_truncate", "vllm_importance_sampling_cap": 4},
            {MODE: "sequence_product_truncate", LIMIT: 4},
        ),
        ({"multi_objective_aggregation": "normalize_then_sum"}, {"scale_rewards": "gdpo", "gdpo_epsilon": 1e-4}),
        (
            {"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": "group"},
            {"scale_rewards": "gdpo"},
        ),
        ({"scale_rewards": False, "mask_truncated_completions": True}, {"scale_rewards": "none", "overlong_filter": 1}),
        ({"warmup_steps": 0.1, "max_steps": -1}, {"warmup_ratio": 0.1, "warmup_steps": 0, "max_steps": None}),
        ({"bf16": True, "model_init_kwargs": {"dtype": torch.float32}}, {"torch_dtype": "bfloat16"}),
        ({"bf16": False}, {"torch_dtype": "float32"}),
        ({"bf16": False, "model_init_kwargs": {"dtype": "bfloat16"}}, {"torch_dtype": "bfloat16"}),
        ({"output_dir": Path("here"), "report_to": [], "top_k": None}, {"output_dir": "here", "report_to": []}),
        ({"save_strategy": "epoch", "save_only_model": True}, {"save_strategy": "epoch", "save_state_limit": 0}),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
            {"min_lr_rate": 0.1},
        ),
        ({"use_vllm": True, "vllm_importance_sampling_clip_max": None}, {LIMIT: sys.float_info.max}),
        ({"vllm_server_base_url": "http://node:81/"}, {"vllm_server_host": "node", "vllm_server_port": 81}),
        ({"max_tool_calling_iterations": 2, "generation_kwargs": {"stop": "."}}, {"max_turns": 3, "stop_words": ["."]}),
        ({"model_init_kwargs": {"revision": "main", "attn_implementation": None}}, {}),
        ({"eval_strategy": "steps", "split_dataset_ratio": 0.2, "logging_steps": 3}, {"eval_steps": 3}),
        ({"tensor_model_parallel_size": 2, "dynamic_sample": True}, {"tensor_model_parallel_size": 2}),
        ({"log_on_each_node": False, "fp16": False, "optim": "adamw_torch"}, {}),
    ],
)
def test_arguments_keep_their_meaning(config, expected):
    flags, notices = translated(config)
    assert ({name: flags[name] for name in expected}, notices) == (expected, [])


@pytest.mark.parametrize(
    ("config", "arguments", "name"),
    [
        ({"use_liger_kernel": True}, {}, "use_liger_kernel"),
        ({"eval_steps": 5}, {}, "eval_steps"),
        ({}, {"eval_dataset": ROWS}, "eval_dataset"),
        ({"vllm_importance_sampling_mode": "token_mask"}, {}, "vllm_importance_sampling_mode"),
        ({"model_init_kwargs": {"attn_implementation": "sdpa"}}, {}, "model_init_kwargs['attn_implementation']"),
    ],
)
def test_an_argument_with_no_effect_gets_a_notice(config, arguments, name):
    assert [notice.partition(" has no effect")[0] for notice in translated(config, **arguments)[1]] == [name]


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"num_generation": 4}, "Did you mean num_generations?"),
        ({"fp16": True}, "fp16=True is not supported"),
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1 is not supported"),
        ({"sapo_temperature_pos": -1}, "sapo_temperature_pos can't be -1"),
        ({"bf16": True, "torch_dtype": "float32"}, "contradict each other"),
        ({"max_completion_length": None}, "can't be None"),
        ({"model_init_kwargs": {"revision": "v2"}}, "Load the model yourself"),
        ({"model": "m"}, "an argument of GRPOTrainer"),
    ],
)
def test_the_config_refuses_a_mistake_at_once(config, phrase):
    with pytest.raises(UserError) as caught:
        GRPOConfig(**config)
    assert phrase in str(caught.value)


def test_the_config_names_all_mistakes_in_one_message():
    with pytest.raises(UserError) as caught:
        GRPOConfig(min_p=0.1, repetition_penalty=1.1, sync_ref_model=True, beta=-1, teacher="t")
    starts = [
        "min_p=0.1, repetition_penalty=1.1 are not",
        "sync_ref_model=True is not",
        "GRPOConfig has no",
        "beta can't",
    ]
    lines = str(caught.value).splitlines()
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


@dataclasses.dataclass
class OwnConfig(GRPOConfig):
    learning_rate: float = 3e-6
    system: str = "a field of the script's own, with the name of one of our flags"
    callbacks: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self):
        super().__post_init__()
        self.label = f"run-{self.seed}"


def test_trls_parser_fills_a_subclass_from_yaml_and_flags(tmp_path):
    from trl import ModelConfig, TrlParser
    from trl.scripts.grpo import GRPOScriptArguments

    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "beta: 1e-2\neval_strategy: no\nlora_alpha: 4\nreport_to: wandb\nsave_steps: 0.25\ncallbacks: [a]\n"
        "train_flags: {max_length: 77}\nhub_token: SECRET\n"
    )
    words = ["--config", str(recipe), "--use_vllm", "--logging_steps", "2", "--tensor_model_parallel_size", "2"]
    words += ["--chat_template_kwargs", '{"enable_thinking": false}', "--no_vllm_importance_sampling_correction"]
    _, config, model = TrlParser((GRPOScriptArguments, OwnConfig, ModelConfig)).parse_args_and_config(words)
    assert (config.callbacks, config.label, config.eval_strategy, model.lora_alpha) == (["a"], "run-42", "no", 4)
    assert "SECRET" not in f"{config} {config.to_dict()}" and config.hub_token == "SECRET"
    spelled_out = {
        **{"beta": 0.01, "report_to": "wandb", "save_steps": 0.25, "max_length": 77, "use_vllm": True},
        **{"logging_steps": 2, "tensor_model_parallel_size": 2, "chat_template_kwargs": {"enable_thinking": False}},
        **{"vllm_importance_sampling_correction": False, "learning_rate": 3e-6},
    }
    assert translated(args=config) == translated(spelled_out)
    with pytest.raises(UserError, match="Did you mean max_steps"):
        config.max_step = 8
    with pytest.raises(UserError, match="fp16=True"):
        OwnConfig("out", fp16=True)


@pytest.mark.parametrize("config", [{}, {"beta": 0.1, "use_vllm": True, "max_length": 9, "warmup_steps": 0.1}])
def test_a_replaced_or_pickled_config_means_the_same(config):
    replaced = dataclasses.replace(GRPOConfig(**config), seed=7)
    expected = translated(config | {"seed": 7, "report_to": []})
    assert translated(args=pickle.loads(pickle.dumps(replaced))) == expected


def test_a_config_can_be_read_copied_and_changed():
    config = copy.deepcopy(GRPOConfig("out", beta=0.1))
    config.max_steps = 7
    assert (config.output_dir, config.beta, config.num_generations, config.loss_type) == ("out", 0.1, 8, "dapo")
    with pytest.raises(UserError, match="max_steps"):
        config.max_step = 8
    assert translated(args=config)[0]["max_steps"] == 7


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (lambda: {"train_dataset": iter(ROWS)}, "streamed dataset"),
        (lambda: {"train_dataset": None}, "train_dataset is required"),
        (lambda: {"args": GRPOConfig(eval_strategy="steps")}, "no rows to evaluate on"),
        (lambda: {"args": GRPOConfig(reward_weights=[1, 2])}, "2 reward_weights"),
        (lambda: {"reward_funcs": [tiny()]}, "no head for scores"),
        (lambda: {"peft_config": LoraConfig(use_dora=True)}, "use_dora=True"),
        (lambda: {"peft_config": IA3Config()}, "only LoRA"),
        (lambda: {"peft_config": LoraConfig(), "args": GRPOConfig(lora_rank=2)}, "contradict each other"),
        (lambda: {"model": tiny().requires_grad_(False)}, "is frozen"),
        (lambda: {"model": tiny(hidden_act="gelu")}, "The model's config.json has hidden_act"),
    ],
)
def test_the_trainer_refuses_a_mistake_at_once(arguments, phrase):
    with pytest.raises(UserError, match=phrase):
        trainer(**arguments())


def test_a_merged_adapter_is_a_model_like_any_other():
    model = get_peft_model(tiny(), LoraConfig()).merge_and_unload().requires_grad_()
    assert trainer(model=model).model is model


def test_a_subclass_cant_replace_what_is_never_called():
    class Custom(GRPOTrainer):
        def compute_loss(self): ...

    with pytest.raises(UserError, match="compute_loss would never be called"):
        Custom("org/model", checksum, train_dataset=ROWS)


@pytest.mark.parametrize("config", [LoraConfig(), LoraConfig(r=4, use_rslora=True, target_modules="all-linear")])
def test_a_lora_config_means_what_it_does_to_peft(config):
    flags, _ = translated(peft_config=config)
    layers = dict(get_peft_model(tiny(), copy.copy(config)).named_modules())
    scales = {name.split(".")[-1]: layer.scaling["default"] for name, layer in layers.items() if hasattr(layer, "r")}
    assert set(scales.values()) == {flags["lora_alpha"] / flags["lora_rank"]}
    assert flags["target_modules"] == (sorted(scales) if len(scales) < 7 else ["all-linear"])


def test_each_reward_keeps_its_weight_and_gets_a_name_of_its_own():
    loaded = tiny(AutoModelForSequenceClassification)
    rewards = ["org/judge", lambda: 0, lambda: 1, partial(checksum), "format", loaded]
    flags, _ = translated({"reward_weights": [1, 2, 3, 4, 5, 6]}, reward_funcs=rewards)
    weights = dict(zip(flags["reward_funcs"] + flags["reward_model"], flags["reward_weights"], strict=True))
    assert flags["reward_model"] == ["org/judge"]
    assert weights == {
        "org/judge": 1,
        "<lambda>": 2,
        "<lambda>_2": 3,
        "checksum": 4,
        "format": 5,
        type(loaded).__name__: 6,
    }
