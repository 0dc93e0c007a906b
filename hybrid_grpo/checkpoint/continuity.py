"""What a resumed run keeps of the run that saved it, and what it may change."""

from math import isclose
from pathlib import Path
from secrets import token_hex
from typing import Any

from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.resume import AUTO, FLAG, Start
from hybrid_grpo.checkpoint.shelf import checkpoints_in, set_aside
from hybrid_grpo.checkpoint.weights import writing
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.runtime.errors import AgreedError, UserError
from hybrid_grpo.runtime.world import World

type Changes = dict[str, dict[str, Any]]  # by flag: "from" and "to"

OF_THE_START = ("resume_from_checkpoint", "output_dir")
BATCH_FLAGS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "global_batch_size",
    "num_generations",
    "chord_sft_per_device_train_batch_size",
    "chord_sft_global_batch_size",
)
BATCH_SIZES = ("global_batch_size", "chord_sft_global_batch_size")
ADAPTER_FLAGS = ("lora_rank", "lora_alpha")  # other targets show as other tensors


def kept_flags(start: Start, asked: dict[str, Any], machines: dict[str, Any]) -> dict[str, Any]:
    """What was chosen for the user then, and must not be chosen differently now."""
    if start.checkpoint is None:
        return {}
    earlier = start.checkpoint.record
    changed, kept = _changes(earlier.asked, asked), dict[str, Any]()
    if not changed.keys() & BATCH_FLAGS:  # these count per process, and there may be more or fewer now
        kept |= {name: earlier.args[name] for name in BATCH_SIZES}
    if not changed and _are_alike(machines, earlier.machines):
        kept |= earlier.planned
    return kept


def changes_since(start: Start, now: RunRecord) -> Changes:
    """Refuses those that would make the checkpoint, or the folder's logs, mean something else."""
    if start.checkpoint is None:
        return {}
    earlier = start.checkpoint.record
    changes = _changes(earlier.args, now.args)
    for name in ("tuner_type", *(ADAPTER_FLAGS if now.args["tuner_type"] == "lora" else ())):
        if name in changes:
            raise UserError(
                f"{FLAG}: {start.checkpoint.path} was trained with --{name} {earlier.args[name]}, not "
                f"{now.args[name]}. Pass that value, or start anew from its weights with --model."
            )
    if not start.in_place and start.step >= now.args["max_steps"]:
        raise UserError(
            f"{FLAG}: a branch counts on from step {start.step}, and this run ends at step {now.args['max_steps']}. "
            "Raise --max_steps or --num_train_epochs."
        )
    for name in sorted(earlier.data.keys() & now.data.keys()):
        if earlier.data[name] != now.data[name]:
            if start.checkpoint.path.parent == Path(now.args["output_dir"]).expanduser().resolve():
                raise UserError(
                    f"The rows of {name} have changed, or others of them are used, since the checkpoint. Restore "
                    f"them, or branch the run: {FLAG} {start.checkpoint.path} with another --output_dir."
                )
            changes[f"rows of {name}"] = {"from": earlier.data[name], "to": now.data[name]}
    return changes | _changes({"processes": earlier.machines["ranks"]}, {"processes": now.machines["ranks"]})


def describe_start(start: Start, changes: Changes, steps: int) -> list[tuple[str, str]]:
    """For the start-up summary: a label and its text."""
    if start.checkpoint is None:
        return []
    finished = ": nothing is left to train, unless --max_steps is raised" if start.step >= steps else ""
    lines = [("resume", f"after step {start.step}, from {start.checkpoint.path}{finished}")]
    return lines + [("changed", f"{name}: {change['from']} -> {change['to']}") for name, change in changes.items()]


def check_nodes_agree(world: World, folder: RunFolder, start: Start, record: RunRecord) -> None:
    """Each node has read the disk by itself. All ranks call this together, before any weights load."""
    if world.size == world.local_size:
        return
    probe = folder.path / world.gather(f".shared-{token_hex(4)}")[0]
    with writing(world, folder.path):
        if world.is_main:
            probe.touch()
    found = probe.exists(), start.step, sorted(record.data.values()), record.hub_commits
    seen, steps, data, commits = zip(*world.gather(found), strict=True)
    if world.is_main:
        probe.unlink()
    # A node may have as a folder what another fetches from the hub.
    same_commits = [all(commits[0].get(name, commit) == commit for name, commit in own.items()) for own in commits]
    faults = (
        (seen, f"has another --output_dir {folder.path} than rank 0. Put it on a file system that all nodes share"),
        (steps, "found another checkpoint than rank 0. Wait until all nodes show the same files, and start again"),
        (data, "read other rows of the datasets than rank 0. Give all nodes the same files"),
        (same_commits, "has another commit of a model than rank 0. Give all nodes the same hub cache (HF_HOME)"),
    )
    for values, fault in faults:
        for rank, value in enumerate(values):
            if value != values[0]:
                raise AgreedError(f"Rank {rank} {fault}.")


def claim_folder(folder: RunFolder, start: Start, args: dict[str, Any], changes: Changes) -> None:
    """Readies the folder for the first line that this start writes."""
    if start.in_place:
        for step, path in checkpoints_in(folder.path).items():
            if step > start.step and path not in start.damaged:
                raise UserError(
                    f"Another job saved {path} while this one was starting. Start it again, with {FLAG} {AUTO}."
                )
        for path in start.damaged:
            set_aside(path)
        folder.rewind(start.step, start.evaluated)
    else:
        folder.check_unused()  # again: another run may have come and gone since
    if start.checkpoint:
        folder.record_resume(start.checkpoint.path, start.step, changes, branch=not start.in_place)
    folder.write_args(args)


def _are_alike(machines: dict[str, Any], others: dict[str, Any]) -> bool:
    """Nodes of one kind report slightly different amounts of host memory."""
    host = "host_bytes"
    return machines | {host: 0} == others | {host: 0} and isclose(machines[host] or 0, others[host] or 0, rel_tol=0.01)


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> Changes:
    """A flag that only one release knows is no change."""
    return {
        name: {"from": earlier[name], "to": value}
        for name, value in now.items()
        if earlier.get(name, value) != value and name not in OF_THE_START
    }
