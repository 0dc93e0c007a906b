"""Describes a plan, or why a job doesn't fit and the smallest changes with which it would."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, combinations, islice
from math import ceil
from typing import Any

from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.models.fp8 import Fp8
from hybrid_grpo.planning import search
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.planning.hardware import GIB, USUAL_GPUS_PER_NODE, usable_bytes
from hybrid_grpo.planning.layouts import may_split
from hybrid_grpo.planning.memory import Estimate, Parts, checkpoint_bytes
from hybrid_grpo.planning.step_time import StepTime
from hybrid_grpo.planning.workload import Workload

MAX_GPU_GROWTH = 32  # no more than this multiple of the current GPUs is suggested
LAYOUTS_FOR_LESS_RAM = 16  # the fastest ones are tried when a plan needs too much CPU RAM
MIN_TOKENS = 256  # no shorter prompts or completions are offered


def gib(size: int) -> str:
    return f"{size / GIB:,.1f}"


def largest_parts(parts: Parts, count: int = 3) -> str:
    """Describe the largest uses of memory, in GiB."""
    sizes = sorted(asdict(parts).items(), key=lambda item: -item[1])[:count]
    return ", ".join(f"{_label(name)} {gib(size)}" for name, size in sizes)


def as_words(flags: Mapping[str, Any]) -> str:
    """Return the flags as command-line text."""
    return " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())


def kv_cache_tokens(work: Workload, found: Estimate) -> int:
    return work.sampler.cache_tokens(found.arrangement.sampler_tp, found.kv_cache)


def brief(work: Workload, found: Estimate, flags: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the plan's lines of the start-up summary, each a label and its text."""
    given = work.settings.flat()
    chosen = {name: value for name, value in flags.items() if given[name] is None}
    lines = [("weights", _describe_weights(work, found))]
    if not work.cluster.on_gpu:
        return lines
    peaks = ", ".join(f"{name} {gib(parts.total)}" for name, parts in found.phases.items())
    return [
        *lines,
        *([("chosen", as_words(chosen))] if chosen else []),
        ("memory", f"planned GiB per GPU, of {work.cluster.gpu_bytes / GIB:g}: {peaks}; per node {gib(found.host)}"),
        ("cache", _describe_cache(work, found)),
        ("step", _describe_time(work, found)),
    ]


def full(work: Workload, found: Estimate, flags: Mapping[str, Any], runners_up: Sequence[Estimate]) -> str:
    """Return the report that `plan` prints."""
    cluster, candidate = work.cluster, found.arrangement
    tuner = f"LoRA of rank {work.lora.rank}" if work.lora else "full fine-tuning"
    base = " in FP8" if work.spec.quantization else ""
    lengths = f"{work.prompt_tokens:,} + {work.settings.completion_tokens:,} tokens"
    carried = ", plus any untrained tensors in the model's files" if work.spec.carried and not work.lora else ""
    above = [
        ("model", f"{work.settings.model.model}, {work.base.whole:,} parameters{base}, {tuner}"),
        ("batch", f"{work.groups * work.settings.batch.num_generations} completions a step, of up to {lengths}"),
        ("GPUs", f"{cluster.ranks} x {cluster.gpu_bytes / GIB:g} GiB, {cluster.ranks_per_node} per node"),
        ("trainer", candidate.in_words(cluster.ranks)),
        ("sampler", _describe_sampler(work, found)),
        ("weights", _describe_weights(work, found)),
    ]
    below = [
        ("cache", _describe_cache(work, found)),
        ("host", f"{gib(found.host)} GiB of RAM per node"),
        ("disk", f"{gib(checkpoint_bytes(work))} GiB per checkpoint{carried}"),
        ("flags", as_words(flags)),
    ]
    sections = [labelled(above), _format_table(work, found), labelled(below)]
    if search.fits_gpus(work, found):
        others = [
            ("" if index else "next", f"{_seconds(work, other)}: {_describe_layout(work, other)}")
            for index, other in enumerate(runners_up)
        ]
        sections.append(labelled([("step", _describe_time(work, found)), *others]))
    return "\n\n".join(sections)


def why_the_cpu_optimizer(work: Workload, found: Estimate) -> str:
    """Return the notice for a plan that resorts to the CPU optimizer: what the best plan without it lacks."""
    resort = f"Adam runs on the CPU (--offload_optimizer), and a node needs {gib(found.host)} GiB of RAM."
    without = replace(work, settings=work.settings.changed(offload_optimizer=False))
    if other := search.best(without):
        return (
            f"{resort} A step takes an estimated {_seconds(work, found)}. --offload_optimizer false also fits, at "
            f"{_seconds(work, other.estimate)}: {_describe_layout(work, other.estimate)}."
        )
    peak, usable = search.leanest(without).peak, usable_bytes(work.cluster)
    return (
        f"{resort} With Adam on the GPUs, the job misses by {gib(peak - usable)} GiB: at best a GPU needs {gib(peak)}, "
        f"and {gib(usable)} are usable."
    )


def labelled(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:8} {text}" for label, text in lines)


def _format_table(work: Workload, found: Estimate) -> str:
    columns = [asdict(parts) for parts in found.phases.values()]
    rows = [
        ["GiB per GPU", *found.phases],
        *([_label(name), *(gib(one[name]) if one[name] else "-" for one in columns)] for name in columns[0]),
        ["peak", *(gib(parts.total) for parts in found.phases.values())],
        ["usable", *[gib(usable_bytes(work.cluster))] * len(columns)],
    ]
    return "\n".join(f"{label:16}" + "".join(f"{cell:>11}" for cell in cells) for label, *cells in rows)


def _describe_time(work: Workload, found: Estimate) -> str:
    seconds = StepTime(work).of(found.arrangement, found.kv_cache)
    parts = ", ".join(f"{name} {_rounded(part)}" for name, part in vars(seconds).items() if round(part, 1))
    server = ", without the server's sampling" if found.arrangement.remote else ""
    return f"an estimated {_rounded(seconds.total)} s on {work.card.name} GPUs{server} ({parts})"


def _seconds(work: Workload, found: Estimate) -> str:
    return f"{_rounded(StepTime(work).of(found.arrangement, found.kv_cache).total)} s"


def _rounded(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 10 else 1}f}"


def _describe_layout(work: Workload, found: Estimate) -> str:
    candidate = found.arrangement
    parts = [candidate.in_words(work.cluster.ranks), _describe_sampler(work, found)]
    if not candidate.shared:
        parts.append("two copies")
    if candidate.offload_optimizer:
        parts.append("Adam on the CPU")
    return "; ".join(parts)


def _describe_sampler(work: Workload, found: Estimate) -> str:
    if found.arrangement.remote:
        return "a server"
    tp = found.arrangement.sampler_tp
    return f"{work.cluster.ranks // tp} x {f'vLLM at TP {tp}' if work.settings.sampler.use_vllm else 'transformers'}"


def _describe_weights(work: Workload, found: Estimate) -> str:
    if found.arrangement.remote:
        return "pushed to the server, which holds its own copy"
    if found.arrangement.shared:
        return "one copy, shared by the trainer and the sampler"
    return "the trainer and the sampler have a copy each"


def _describe_cache(work: Workload, found: Estimate) -> str:
    if found.arrangement.remote:
        return "on the server"
    tp = found.arrangement.sampler_tp
    needed = work.sampler.cache_tokens(tp, work.sampler.batch_cache(tp))
    text = f"{kv_cache_tokens(work, found):,} tokens per sampler; its share of a batch needs up to {needed:,}"
    state = work.spec.state_bytes(1, work.itemsize)
    return text + (f"; a sequence's recurrent state is {state / 2**20:.3g} MiB" if state else "")


def _label(part: str) -> str:
    return part.replace("_", " ").replace("kv", "KV")


def refusal(work: Workload, nearest: Estimate) -> str:
    """Return the error message for a job that doesn't fit, with up to three changes that would each make it fit."""
    if not search.holds_a_sequence(work, nearest):
        return _explain_small_cache(work, nearest)
    changes = islice(
        chain(
            _suggest_less_host_memory(work, nearest),
            _suggest_fewer_flags(work, nearest),
            _suggest_shorter_sequences(work),
            _suggest_more_gpus(work),
            _suggest_other_training(work),
        ),
        3,
    )
    offers = "".join(f"\n  - {change}" for change in changes)
    fix = f"Any one of these fits:{offers}" if offers else "No single change makes it fit: take a smaller model."
    override = "If the plan seems too cautious, --check_memory false runs it all the same."
    return f"{_explain_shortage(work, nearest)} {fix}\n{override}"


def _explain_small_cache(work: Workload, nearest: Estimate) -> str:
    sampler, least = work.settings.sampler, work.sampler.least_cache(nearest.arrangement.sampler_tp)
    flag = "vllm_kv_cache_gb" if sampler.vllm_kv_cache_gb else "vllm_gpu_memory_utilization"
    return (
        f"--{flag} {getattr(sampler, flag):g} gives the KV cache {nearest.kv_cache / GIB:.3g} GiB per rank, and one "
        f"whole sequence needs {least / GIB:.3g} GiB. Raise it, or leave it out to have it planned."
    )


def _explain_shortage(work: Workload, nearest: Estimate) -> str:
    cluster = work.cluster
    if search.fits_gpus(work, nearest):
        return (
            f"This job's plan needs {gib(nearest.host)} GiB of host RAM per node, and there are "
            f"{gib(cluster.host_bytes or 0)} (--host_memory_gb)."
        )
    phase, parts = max(nearest.phases.items(), key=lambda item: item[1].total)
    return (
        f"This job doesn't fit on {cluster.ranks} x {cluster.gpu_bytes / GIB:g} GiB. At best a GPU needs "
        f"{gib(parts.total)} GiB in the {phase} phase ({largest_parts(parts)}), and {gib(usable_bytes(cluster))} are "
        "usable."
    )


def _fits(work: Workload, **flags: object) -> bool:
    """Return whether the job fits once these flags are changed."""
    try:
        with collect_notices():  # discarded: the user didn't ask for these flags
            settings = fill_defaults(work.settings.changed(**flags), work.spec, work.cluster)
    except UserError:  # the change can't be combined with another flag
        return False
    work = replace(work, settings=settings)
    found = search.best(work)
    return found is not None and search.fits_host(work, found.estimate)


def _suggest_less_host_memory(work: Workload, nearest: Estimate) -> Iterator[str]:
    """Suggest the flags of a slower plan that fits the host's RAM too, which the search doesn't consider."""
    if not search.fits_gpus(work, nearest):
        return
    given = work.settings.flat()
    for unused in ([], ["offload_optimizer"], ["offload_model"], ["offload_optimizer", "offload_model"]):
        limited = replace(work, settings=work.settings.changed(**{x: False for x in unused if given[x] is None}))
        for choice in search.ranked(limited, LAYOUTS_FOR_LESS_RAM):
            if search.fits_host(work, choice.estimate):
                flags = choice.estimate.arrangement.flags
                yield as_words({name: value for name, value in flags.items() if given[name] is None})
                return


def _suggest_fewer_flags(work: Workload, nearest: Estimate) -> Iterator[str]:
    """Suggest removing flags that the planner could have chosen: one if that is enough, else two, else all."""
    settings = work.settings
    flat, planned = settings.flat(), [*nearest.arrangement.flags]
    if not settings.sampler.use_vllm:
        planned = [name for name in planned if name not in ("vllm_tensor_parallel_size", "sleep_level")]
    planned += ["vllm_gpu_memory_utilization", "vllm_kv_cache_gb", "vllm_max_num_seqs"]
    planned += [] if may_split(settings) else ["deepspeed"]
    given = [name for name in planned if flat[name] is not None]
    if not given or not _fits(work, **dict.fromkeys(given)):
        return
    for count in (1, 2, len(given)):
        if enough := [names for names in combinations(given, count) if _fits(work, **dict.fromkeys(names))]:
            yield from ("leave out " + " and ".join(f"--{name}" for name in names) for names in enough[:2])
            return


def _suggest_shorter_sequences(work: Workload) -> Iterator[str]:
    """Suggest lengths that fit, found by repeatedly halving the longer of the prompt and the completion."""
    asked, flag = (work.prompt_tokens, work.settings.completion_tokens), work.settings.episodes.length_flag
    prompt, completion = asked
    while max(prompt, completion) >= 2 * MIN_TOKENS:
        prompt, completion = (prompt // 2, completion) if prompt > completion else (prompt, completion // 2)
        if _fits(replace(work, prompt_tokens=prompt), **{flag: completion}):
            lengths = zip(("max_length", flag), (prompt, completion), asked, strict=True)
            yield " ".join(f"--{name} {length}" for name, length, before in lengths if length != before)
            return


def _suggest_more_gpus(work: Workload) -> Iterator[str]:
    """Suggest a number of GPUs that fits, found by doubling the GPUs of a single node, and then the nodes."""
    cluster = work.cluster
    while cluster.ranks < MAX_GPU_GROWTH * work.cluster.ranks:
        if cluster.ranks == cluster.ranks_per_node < USUAL_GPUS_PER_NODE:
            gpus = 2 ** cluster.ranks.bit_length()
            cluster = replace(cluster, ranks=gpus, ranks_per_node=gpus)
        else:
            cluster = replace(cluster, ranks=2 * cluster.ranks)
        if _fits(replace(work, cluster=cluster)):
            nodes = ceil(cluster.ranks / cluster.ranks_per_node)
            yield f"{cluster.ranks} GPUs" + (f" on {nodes} nodes" if nodes > 1 else "") + f" (--gpus {cluster.ranks})"
            return


def _suggest_other_training(work: Workload) -> Iterator[str]:
    settings = work.settings
    for name, value, effect in (
        ("torch_dtype", "bfloat16", ""),
        ("use_vllm", True, ", which can split the sampler"),
        ("tuner_type", "lora", ""),
        ("beta", 0, ", which needs no reference model"),
    ):
        unset = {"vllm_tensor_parallel_size": None, "sleep_level": None} if name == "use_vllm" else {}
        if settings.flat()[name] != value and _fits(work, **{name: value}, **unset):
            yield f"--{name} {str(value).lower()}{effect}"
    if work.lora and not work.spec.quantization:
        in_fp8 = replace(work, spec=replace(work.spec, quantization=Fp8()))
        if _fits(in_fp8, quant_method="fp8"):
            yield "--quant_method fp8, which stores the frozen weights in 8 bits"
