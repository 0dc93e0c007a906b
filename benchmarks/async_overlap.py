"""Seconds per step with and without --async_generate, through a rollout server that has a core or a GPU of its own.

    python benchmarks/async_overlap.py [--steps 6] [--prompt_tokens 48] [--completion_tokens 48]

Needs two cores, or two GPUs. The model is random and never stops early, so every step does the same work. Set the two
lengths so that sampling and training take about the same time. Exits with 1 if an async step takes over 0.65 of a
synchronous one.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

LIMIT, WARM_UP, VOCAB = 0.65, 2, 1024
PHASES = ("step", "sync", "sample", "reward", "train")


def write_inputs(folder: Path, args: argparse.Namespace) -> None:
    """A model whose tokens are the numbers below VOCAB, its prompts, and a reward that varies in every group."""
    torch.manual_seed(0)
    sizes = {"hidden_size": args.hidden, "intermediate_size": 4 * args.hidden, "num_hidden_layers": args.layers}
    config = transformers.Qwen3Config(
        **sizes, vocab_size=VOCAB, num_attention_heads=args.hidden // 64, num_key_value_heads=2, head_dim=64
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[0] = 0  # the stop token's logit lies in the middle, where top_k never reaches
    backend = Tokenizer(models.WordLevel({"<stop>": 0} | {str(token): token for token in range(1, VOCAB)}, "1"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    model.save_pretrained(folder / "model")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<stop>")
    tokenizer.save_pretrained(folder / "model")
    rows = torch.randint(1, VOCAB, (64, args.prompt_tokens)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": " ".join(map(str, row))}) + "\n" for row in rows))
    (folder / "reward.py").write_text("def spread(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")


def start(place: int, command: str, flags: dict[str, object], log: Path) -> subprocess.Popen[bytes]:
    """On the GPU of that index, or without GPUs on that core alone."""
    words = [sys.executable, "-m", "hybrid_grpo", command, *(f"--{name}={value}" for name, value in flags.items())]
    variables = os.environ | {"NPROC_PER_NODE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    if torch.cuda.device_count():
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[place]
    else:
        variables["OMP_NUM_THREADS"] = "1"
        words = ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[place]), *words]
    with log.open("wb") as file:
        return subprocess.Popen(words, env=variables, stdout=file, stderr=subprocess.STDOUT)


@contextmanager
def serving(folder: Path, length: int) -> Iterator[int]:
    """Gives the port. The trainer waits for the server by itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {"model": folder / "model", "port": port, "vllm_max_model_len": length}
    server = start(1, "rollout", flags, folder / "server.log")
    try:
        yield port
    finally:
        server.terminate()
        server.wait()


def seconds(folder: Path, port: int, args: argparse.Namespace, overlapped: bool) -> dict[str, float]:
    """By phase, the median over the steps after the warm-up."""
    run = folder / f"async-{overlapped}"
    flags = {
        "model": folder / "model",
        "dataset": folder / "rows.jsonl",
        "use_chat_template": False,
        "external_plugins": folder / "reward.py",
        "reward_funcs": "spread",
        "tuner_type": "full",
        "beta": 0,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 8,  # room for a whole group in a micro-batch
        "top_k": VOCAB // 8,
        "global_batch_size": args.batch,
        "max_completion_length": args.completion_tokens,
        "max_steps": WARM_UP + args.steps,
        "vllm_mode": "server",
        "vllm_server_port": port,
        "async_generate": overlapped,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": run,
    }
    if start(0, "train", flags, folder / "train.log").wait():
        sys.exit((folder / "server.log").read_text() + (folder / "train.log").read_text())
    lines = [json.loads(line) for line in (run / "logging.jsonl").read_text().splitlines()][WARM_UP:]
    return {phase: median(line[f"time/{phase}"] for line in lines) for phase in PHASES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 6, "prompt_tokens": 48, "completion_tokens": 48, "batch": 16, "hidden": 512, "layers": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if (torch.cuda.device_count() or len(os.sched_getaffinity(0))) < 2:
        parser.error("the server and the trainer each need a GPU, or without GPUs a core, of their own")
    with TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch), args)
        with serving(folder, args.prompt_tokens + args.completion_tokens) as port:
            results = {name: seconds(folder, port, args, name == "async") for name in ("sync", "async")}
    print(f"| mode | {' | '.join(PHASES)} |\n|{' --- |' * (len(PHASES) + 1)}")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in result.values())} |")
    ratio = results["async"]["step"] / results["sync"]["step"]
    print(f"\nAn async step takes {ratio:.2f} of a synchronous one; the limit is {LIMIT}.")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
