"""Describes what users and older trainers depend on, in a form that holds no name of a class or module of ours."""

import json
from importlib import import_module
from pathlib import Path

from tests.support.command import hybrid_grpo, read_lines

MODEL = Path(__file__).parents[1] / "checkpoint/format_1/model"
REWARDS = Path(__file__).parents[1] / "support/rewards.py"


def flags():
    """Return each command's flags, as "spellings = default"."""
    from hybrid_grpo.cli.main import COMMANDS
    from hybrid_grpo.config.flags import flags_of

    commands = {name: import_module(f"hybrid_grpo.cli.{name}").COMMAND for name in COMMANDS}
    return {
        name: sorted(f"{' '.join(flag.spellings)} = {flag.default}" for flag in flags_of(command.model))
        for name, command in commands.items()
    }


def messages():
    """Return the JSON schema of each server route's request and reply."""
    from fastapi import FastAPI
    from pydantic import TypeAdapter

    from hybrid_grpo.rollout.server import protocol
    from hybrid_grpo.rollout.server.routes import TrainerRoutes

    app = FastAPI()
    TrainerRoutes(None, None, None).attach(app)
    api = app.openapi()
    found = {}
    for path, methods in api["paths"].items():
        parts = {"request": methods["post"]["requestBody"], "reply": methods["post"]["responses"]["200"]}
        schemas = {name: part["content"]["application/json"]["schema"] for name, part in parts.items()}
        found[path] = _without_names(schemas, api["components"]["schemas"])
    finished = TypeAdapter(protocol.CollectResponse).json_schema(mode="serialization")
    definitions = finished.pop("$defs")
    for route in ("collect", "pause"):  # these encode their own replies
        found[f"/trainer/{route}"]["reply"] = _without_names(finished, definitions)
    return found


def _without_names(schema, definitions):
    if isinstance(schema, list):
        return [_without_names(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _without_names(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {
        key: _without_names(value, definitions) for key, value in schema.items() if key not in ("title", "description")
    }


def completions(folder, use_vllm):
    """Return the rows and tokens of a run that draws a subset, holds rows out, resamples and evaluates."""
    dataset = folder / "rows.jsonl"
    dataset.write_text("".join(json.dumps({"prompt": f"Row {row}"}) + "\n" for row in range(20)))
    words = f"""train --model {MODEL} --dataset {dataset}#16 --split_dataset_ratio 0.125 --eval_steps 2 --seed 7
        --external_plugins {REWARDS} --reward_funcs flat_for_even_rows --dynamic_sample true --max_steps 2
        --num_generations 2 --global_batch_size 6 --max_completion_length 6 --learning_rate 0 --torch_dtype float32
        --use_vllm {use_vllm} --log_completions true --report_to none --output_dir {folder / "run"}"""
    outcome = hybrid_grpo(words.split())
    assert outcome.status == 0, outcome.output
    trained, evaluated = (read_lines(folder / "run" / name) for name in ("completions.jsonl", "eval_completions.jsonl"))
    return {
        "trained": [f"step {r['step']}, group {r['group']}, row {r['row']}: {r['completion_ids']}" for r in trained],
        "evaluated": [[row["row"], *(each["text"] for each in row["completions"])] for row in evaluated],
    }
