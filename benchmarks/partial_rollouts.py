"""Decode steps for each trained token, with and without --partial_rollouts, in real runs with vLLM.

    python -m benchmarks.partial_rollouts [--steps 12] [--median 32] [--batch 256]

The model is built to count. After token N it writes N + 1 or stops, with odds that make its lengths log-normal
(sigma 1), and completions are cut at 16 times the median. The learning rate is 0, so both runs train on the same
completions. Exits with 1 if partial rollouts need over 0.4 of the decode steps.
"""

import argparse
import json
import sys
from math import log, sqrt
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.async_overlap import start

LIMIT, CUT = 0.4, 16
STOP, START = 0, 1
NEVER = -40.0  # a logit


def write_inputs(folder: Path, median: int) -> None:
    """Write the counting model, a prompt that starts it, and a reward."""
    vocab = CUT * median + 2
    hidden = -(-vocab // 64) * 64
    sizes = {"hidden_size": hidden, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    config = transformers.Qwen3Config(**sizes, vocab_size=vocab, num_attention_heads=1, num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # The layer adds nothing to a token's one-hot embedding, so the head is a table of the next token's logits.
    model.model.embed_tokens.weight.copy_(torch.eye(vocab, hidden) * sqrt(hidden))
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    logits = torch.full((vocab, hidden), NEVER)
    longer_than = [1.0, *(1 - NormalDist().cdf(log(length / median)) for length in range(1, vocab))]
    for token in range(START, vocab - 1):  # the next token is the completion's token number `token`
        goes_on = longer_than[token] / longer_than[token - 1]
        logits[token + 1, token], logits[STOP, token] = log(goes_on), log(1 - goes_on)
    model.lm_head.weight.copy_(logits / sqrt(hidden))
    model.save_pretrained(folder / "model")

    backend = Tokenizer(models.WordLevel({"<stop>": STOP} | {str(token): token for token in range(1, vocab)}, "1"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<stop>").save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": str(START)}) + "\n")
    (folder / "reward.py").write_text("def length(completion_ids):\n    return [len(ids) for ids in completion_ids]\n")


def measure(folder: Path, args: argparse.Namespace, partial: bool) -> dict[str, float]:
    """Train, and return totals over the whole run, whose last step waits for every completion."""
    run = folder / f"partial-{partial}"
    flags = {
        "model": folder / "model",
        "dataset": folder / "rows.jsonl",
        "use_chat_template": False,
        "external_plugins": folder / "reward.py",
        "reward_funcs": "length",
        "tuner_type": "full",
        "learning_rate": 0,
        "beta": 0,
        "temperature": 1,
        "use_vllm": True,
        "global_batch_size": args.batch,
        "max_completion_length": CUT * args.median,
        "max_steps": args.steps,
        "partial_rollouts": partial,
        "log_completions": True,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": run,
    }
    if start(0, "train", flags, folder / "train.log").wait():
        sys.exit((folder / "train.log").read_text())
    lines, rows = _read_lines(run / "logging.jsonl"), _read_lines(run / "completions.jsonl")
    lengths = sorted(len(row["completion_ids"]) for row in rows)
    return {
        "decode steps": sum(line["rollout/decode_steps"] for line in lines),
        "trained tokens": sum(lengths),
        "median length": lengths[len(lengths) // 2],
        "tokens computed again": sum(line.get("rollout/recomputed_tokens", 0) for line in lines),
        "largest staleness": max(row["step"] - 1 - row["policy_version"] for row in rows),
        "seconds sampling": sum(line["time/sample"] for line in lines),
    }


def _read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"steps": 12, "median": 32, "batch": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch), args.median)
        whole, partial = measure(folder, args, partial=False), measure(folder, args, partial=True)
    print(f"| rollouts | {' | '.join(whole)} |\n|{' --- |' * (len(whole) + 1)}")
    for name, result in {"whole": whole, "partial": partial}.items():
        print(f"| {name} | {' | '.join(f'{value:,.0f}' for value in result.values())} |")
    whole_cost, partial_cost = (result["decode steps"] / result["trained tokens"] for result in (whole, partial))
    ratio = partial_cost / whole_cost
    print(f"\nPartial rollouts need {ratio:.2f} of the decode steps for each trained token; the limit is {LIMIT}.")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
