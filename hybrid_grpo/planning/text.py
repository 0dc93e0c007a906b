"""A plan in words and tables."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hybrid_grpo.planning.cluster import GIB
from hybrid_grpo.planning.memory import Estimate, Parts, checkpoint_bytes
from hybrid_grpo.planning.overheads import usable_bytes
from hybrid_grpo.planning.workload import Workload


def gib(size: int) -> str:
    return f"{size / GIB:,.1f}"


def largest_parts(parts: Parts, count: int = 3) -> str:
    sizes = sorted(asdict(parts).items(), key=lambda item: -item[1])[:count]
    return ", ".join(f"{_label(name)} {gib(size)}" for name, size in sizes)


def as_words(flags: Mapping[str, Any]) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())


def kv_cache_tokens(work: Workload, found: Estimate) -> int:
    return found.kv_cache // work.sampler.token_bytes(found.arrangement.sampler_tp)


def brief(work: Workload, found: Estimate, flags: Mapping[str, Any]) -> list[tuple[str, str]]:
    given = work.settings.flat()
    chosen = {name: value for name, value in flags.items() if given[name] is None}
    lines = [("weights", _weights(work, found))]
    if not work.cluster.on_gpu:
        return lines
    peaks = ", ".join(f"{name} {gib(parts.total)}" for name, parts in found.phases.items())
    return [
        *lines,
        *([("chosen", as_words(chosen))] if chosen else []),
        ("memory", f"planned GiB per GPU, of {work.cluster.gpu_bytes / GIB:g}: {peaks}; per node {gib(found.host)}"),
        ("cache", _cache(work, found)),
    ]


def full(work: Workload, found: Estimate, flags: Mapping[str, Any]) -> str:
    cluster, way = work.cluster, found.arrangement
    sampler = f"vLLM at TP {way.sampler_tp}" if work.settings.sampler.use_vllm else "transformers"
    tuner = f"LoRA of rank {work.lora.rank}" if work.lora else "full fine-tuning"
    lengths = f"{work.prompt_tokens:,} + {work.settings.completion_tokens:,} tokens"
    above = [
        ("model", f"{work.settings.model.model}, {work.base.whole:,} parameters, {tuner}"),
        ("batch", f"{work.groups * work.settings.batch.num_generations} completions a step, of up to {lengths}"),
        ("GPUs", f"{cluster.ranks} x {cluster.gpu_bytes / GIB:g} GiB, {cluster.ranks_per_node} per node"),
        ("trainer", way.in_words(cluster.ranks)),
        ("sampler", "a server" if way.remote else f"{cluster.ranks // way.sampler_tp} x {sampler}"),
        ("weights", _weights(work, found)),
    ]
    below = [
        ("cache", _cache(work, found)),
        ("host", f"{gib(found.host)} GiB of RAM per node"),
        ("disk", f"{gib(checkpoint_bytes(work))} GiB per checkpoint"),
        ("flags", as_words(flags)),
    ]
    return "\n\n".join([labelled(above), _table(work, found), labelled(below)])


def labelled(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:8} {text}" for label, text in lines)


def _table(work: Workload, found: Estimate) -> str:
    columns = [asdict(parts) for parts in found.phases.values()]
    rows = [
        ["GiB per GPU", *found.phases],
        *([_label(name), *(gib(one[name]) if one[name] else "-" for one in columns)] for name in columns[0]),
        ["peak", *(gib(parts.total) for parts in found.phases.values())],
        ["usable", *[gib(usable_bytes(work.cluster))] * len(columns)],
    ]
    return "\n".join(f"{label:16}" + "".join(f"{cell:>11}" for cell in cells) for label, *cells in rows)


def _weights(work: Workload, found: Estimate) -> str:
    if found.arrangement.remote:
        return "pushed to the server, which holds its own copy"
    if found.arrangement.shared:
        return "one copy, shared by the trainer and the sampler"
    return "the trainer and the sampler have a copy each"


def _cache(work: Workload, found: Estimate) -> str:
    if found.arrangement.remote:
        return "on the server"
    tp = found.arrangement.sampler_tp
    needed = work.sampler.batch_cache(tp) // work.sampler.token_bytes(tp)
    return f"{kv_cache_tokens(work, found):,} tokens per sampler; its share of a batch needs up to {needed:,}"


def _label(part: str) -> str:
    return part.replace("_", " ").replace("kv", "KV")
