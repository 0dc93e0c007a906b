import shutil
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, BertConfig

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError
from hybrid_grpo.rewards.base import Classifier, RewardContext, RewardError
from hybrid_grpo.rewards.manager import RewardManager
from tests.rewards.batches import FIRST, GROUPS, HI, groups_of, totals
from tests.support.command import read_lines, train
from tests.support.tiny import VOCAB, tiny_config, tiny_tokenizer, write_tiny_model

# Not the policy's template. It ends in the token that also pads.
TEMPLATE = "{% for turn in messages %}[{{ turn['role'] }}]{{ turn['content'] }}<|im_end|>{% endfor %}"
TEXTS = ["a", "a longer one " * 5, "", "two words", "é" * 20]
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONFIGS = {
    "pad is eos": lambda: tiny_config(num_labels=1),
    "no pad": lambda: tiny_config("llama", num_labels=1, pad_token_id=None),
    "encoder": lambda: BertConfig(vocab_size=VOCAB, num_labels=2, max_position_embeddings=100, **BERT),
}


def write_classifier(folder, kind="pad is eos", template=TEMPLATE):
    model, generator = AutoModelForSequenceClassification.from_config(CONFIGS[kind]()), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name.lower()), 0.2, generator=generator)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.padding_side = template, "left"
    tokenizer.save_pretrained(folder)
    return str(folder)


def alone(folder, texts):
    """Plain transformers, one text at a time."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny_tokenizer()
    return [model(tokenizer(text, return_tensors="pt").input_ids).logits[0, 0].item() for text in texts]


def chat(completion, prompt="hi"):
    return f"[user]{prompt}<|im_end|>[assistant]{completion}<|im_end|>"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", CONFIGS)
def test_batched_scores_equal_those_of_each_text_alone(tmp_path, monkeypatch, kind, device):
    monkeypatch.setattr("hybrid_grpo.rewards.model.TOKENS_PER_PASS", 200)  # two passes
    folder = write_classifier(tmp_path, kind)
    context = RewardContext({"torch_dtype": "float32"}, device=device)
    reward_manager = RewardManager(RewardSettings(reward_model=(folder,)), context)
    assert len(reward_manager.check([FIRST])) == (kind == "encoder")  # which has two logits
    assert totals(reward_manager, groups_of(*TEXTS)) == pytest.approx(alone(folder, map(chat, TEXTS)), abs=1e-3)


def test_the_watchdog_sees_progress_while_a_reward_model_downloads_and_no_longer(tmp_path, monkeypatch):
    folder, load, seen = write_classifier(tmp_path), AutoModelForSequenceClassification.from_pretrained, []

    def is_advancing():
        before = progress.latest()
        time.sleep(0.01)
        return progress.latest() != before

    def download(*args, **options):
        seen.append(is_advancing())
        return load(*args, **options)

    monkeypatch.setattr(AutoModelForSequenceClassification, "from_pretrained", download)
    RewardManager(RewardSettings(reward_model=(folder,))).start()
    assert [*seen, is_advancing()] == [True, False]


def test_a_scripts_loaded_model_keeps_its_place_and_reads_text_prompts_as_trl_does(tmp_path):
    folder = write_classifier(tmp_path, "no pad")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    given = {"judge": Classifier(model, None), "ones": lambda completions: [1] * len(completions)}
    settings = RewardSettings(reward_funcs=("judge", "ones"), reward_weights=(2, 0))
    reward_manager = RewardManager(settings, RewardContext(given=given, trl_shapes=True))
    expected = [2 * logit for logit in alone(folder, ["hia", "hibb", chat("ccc")])]
    assert totals(reward_manager, GROUPS) == pytest.approx(expected, abs=1e-3)
    assert model.config.pad_token_id is None


def test_weights_are_read_only_by_a_rank_that_scores_and_must_be_whole(tmp_path):
    folder = write_classifier(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensors[name] for name in tensors.keys() - {"score.weight"}}, tmp_path / "model.safetensors")
    reward_manager = RewardManager(RewardSettings(reward_model=(folder,)))
    assert reward_manager.check([FIRST]) == reward_manager.score([]) == []
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        reward_manager.start()


def test_a_text_past_an_encoders_positions_is_an_error_of_its_row(tmp_path):
    reward_manager = RewardManager(RewardSettings(reward_model=(write_classifier(tmp_path, "encoder"),)))
    with pytest.raises(RewardError, match=r"(?s)a.jsonl, row 1.*the model takes 100"):
        reward_manager.score(groups_of("short", "long " * 30))


def without_tokenizer(folder):
    write_classifier(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (write_tiny_model, "is a Qwen2ForCausalLM, with no trained head"),
        (without_tokenizer, "has no tokenizer"),
        (lambda folder: tiny_tokenizer().save_pretrained(folder), "failed to load"),
        (lambda folder: write_classifier(folder, template=None), "has no chat template"),
        (lambda folder: write_classifier(folder, template=NO_SYSTEM), r"line 1 .* refused this prompt \(no system"),
    ],
)
def test_a_model_that_cannot_score_is_refused_before_training(tmp_path, write, message):
    write(tmp_path)
    prompts = [replace(FIRST, messages=({"role": "system", "content": "Be brief."}, HI)), FIRST]
    with pytest.raises(UserError, match=message):
        RewardManager(RewardSettings(reward_model=(str(tmp_path),))).check(prompts)


def test_a_run_weighs_the_reward_model_last(tmp_path):
    judge, model = write_classifier(tmp_path / "judge"), write_tiny_model(tmp_path / "model")
    flags = {"reward_funcs": ["constant", "format"], "reward_model": judge, "reward_weights": [1, 0, 3]}
    rows = read_lines(train(model, tmp_path, ranks=2, max_steps=2, **flags) / "completions.jsonl")
    questions = [row["prompt"] for row in read_lines(tmp_path / "prompts.jsonl")]
    logits = alone(judge, [chat(row["completion"], questions[row["row"]]) for row in rows])
    assert [row["rewards"][judge] for row in rows] == pytest.approx(logits, abs=1e-3)
    assert [row["reward"] for row in rows] == pytest.approx([0.35 + 3 * logit for logit in logits], abs=3e-3)
