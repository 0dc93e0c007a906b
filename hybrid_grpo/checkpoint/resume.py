"""Finds the checkpoint to resume from, and checks what the resumed run may change."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path
from secrets import token_hex
from typing import Any

from hybrid_grpo.checkpoint.checksums import fingerprint
from hybrid_grpo.checkpoint.folder import (
    MANIFEST,
    TRAINING_STATE,
    DamagedCheckpoint,
    Manifest,
    checkpoint_path,
    checkpoints_in,
    link_best,
    set_aside,
)
from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.write import writing
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, UserError, collect_notices, notify
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.initial_weights import InitialWeights
from hybrid_grpo.resharding.safetensors_io import WeightFiles

AUTO = "auto"
FLAG = "--resume_from_checkpoint"
BASE, REFERENCE, CARRIED = "base", "reference", "carried"  # the keys of a record's fingerprints

type Changes = dict[str, dict[str, Any]]  # by flag: "from" and "to"

MAY_ALWAYS_CHANGE = ("resume_from_checkpoint", "output_dir")
BATCH_FLAGS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "global_batch_size",
    "num_generations",
    "chord_sft_per_device_train_batch_size",
    "chord_sft_global_batch_size",
)
BATCH_SIZES = ("global_batch_size", "chord_sft_global_batch_size")
ADAPTER_FLAGS = ("lora_rank", "lora_alpha", "use_rslora", "quant_method")  # other targets show as other tensors


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint that can be resumed."""

    path: Path
    step: int
    record: RunRecord
    eval_reward: float | None
    checksums: dict[Path, str]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        manifest = Manifest.read(path)
        manifest.check(path)
        if not manifest.is_resumable:
            raise DamagedCheckpoint(f"{path} holds weights alone, with no {TRAINING_STATE}.")
        checksums = {path / name: checksum for name, checksum in manifest.checksums.items()}
        return cls(path, manifest.step, RunRecord.read(path, manifest.hub_commits), manifest.eval_reward, checksums)


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a run starts from, if any."""

    checkpoint: Checkpoint | None = None
    in_place: bool = False  # the folder is this run's own, and may hold what it wrote after the checkpoint
    damaged: tuple[Path, ...] = ()  # newer checkpoints in it that can't be used
    older_in: RunFolder | None = None  # with `auto`, where to look if the checkpoint turns out to be damaged

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def hub_commits(self) -> dict[str, str]:
        """The model commits that the resumed run must keep, by hub id."""
        return self.checkpoint.record.hub_commits if self.checkpoint else {}

    @property
    def evaluated(self) -> bool:
        """Whether the checkpoint was evaluated. A run can end between a step's save and its evaluation."""
        return self.checkpoint is not None and self.checkpoint.eval_reward is not None

    def after_damage(self, damage: DamagedCheckpoint) -> "ResumePoint":
        """Return where to resume, now that loading has found the checkpoint damaged, or raise UserError."""
        if self.older_in is None:
            raise _refusal(damage) from damage
        return _resume_newest(self.older_in, {checkpoint_path(self.older_in.path, self.step): damage}, self.damaged)

    def back_to(self, step: int) -> "ResumePoint":
        """Return the resume point of the older checkpoint that was loaded, because all newer ones are damaged."""
        assert self.older_in
        paths = checkpoints_in(self.older_in.path)
        with collect_notices():  # loading has shown them
            checkpoint = Checkpoint.read(paths[step].resolve())
        damaged = (path for other, path in paths.items() if step < other <= self.step)
        return replace(self, checkpoint=checkpoint, damaged=(*self.damaged, *damaged))


def find_resume_point(wanted: str | None, folder: RunFolder) -> ResumePoint:
    """Interpret --resume_from_checkpoint for this output folder. Changes nothing on disk."""
    folder.check_creatable()
    if wanted is None:
        folder.check_unused()
        return ResumePoint()
    if wanted == AUTO:
        return _resume_newest(folder)
    path = Path(wanted).expanduser().resolve()
    own = checkpoints_in(folder.path.resolve())
    if path in own.values():
        return _resume_in_place(_read_named(path), max(own))
    if folder.branched_from() == path:  # the same command once more, as after a requeue
        return _resume_newest(folder)
    checkpoint = _read_named(path)
    folder.check_unused()
    return ResumePoint(checkpoint)


def _read_named(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise UserError(f"{FLAG}: {path} is no folder. Give a run's checkpoint-N folder, or {AUTO}.")
    if not (path / MANIFEST).exists() and (inside := checkpoints_in(path)):
        raise UserError(
            f"{FLAG}: {path} is a run's folder. Give one of its checkpoints, such as {inside[max(inside)]}."
        )
    try:
        return Checkpoint.read(path)
    except DamagedCheckpoint as error:
        raise _refusal(error) from error


def _refusal(damage: DamagedCheckpoint) -> UserError:
    return UserError(f"{FLAG}: {damage} Use another checkpoint, or start anew from its weights with --model.")


def _resume_in_place(checkpoint: Checkpoint, newest: int) -> ResumePoint:
    if checkpoint.step < newest:
        raise UserError(
            f"{FLAG}: the run went on to checkpoint-{newest}, which resuming {checkpoint.path.name} in the same folder "
            f"would overwrite. Pass {AUTO}, or branch the run with another --output_dir."
        )
    return ResumePoint(checkpoint, in_place=True)


def _resume_newest(
    folder: RunFolder, found: dict[Path, DamagedCheckpoint] | None = None, reported: tuple[Path, ...] = ()
) -> ResumePoint:
    """Resume from the newest undamaged checkpoint in the folder, or start from scratch if it has no checkpoints.

    `found` and `reported` are known to be damaged, and the user has been told of the second.
    """
    faults = dict(found or {})
    for path in checkpoints_in(folder.path).values():
        if path in faults or path in reported:
            continue
        try:
            checkpoint = Checkpoint.read(path.resolve())
        except DamagedCheckpoint as error:
            faults[path] = error
            continue
        for damaged, fault in faults.items():
            notify(f"{fault} Setting {damaged.name} aside for an older one.")
        return ResumePoint(checkpoint, in_place=True, damaged=(*reported, *faults), older_in=folder)
    if faults:
        raise UserError(
            f"{FLAG} {AUTO}: no checkpoint in {folder.path} can be resumed. {next(iter(faults.values()))} "
            "Restore it, or start anew in another --output_dir."
        )
    if origin := folder.branched_from():  # a branch that has yet to save
        return ResumePoint(_read_named(origin), in_place=True)
    notify(f"{FLAG} {AUTO}: there is no checkpoint yet, so the run starts afresh.")
    return ResumePoint(in_place=True)


def kept_flags(start: ResumePoint, asked: dict[str, Any], machines: dict[str, Any]) -> dict[str, Any]:
    """Return the values that were chosen automatically for the checkpoint's run, and must stay the same now."""
    if start.checkpoint is None:
        return {}
    earlier = start.checkpoint.record
    changed, kept = _changes(earlier.asked, asked), dict[str, Any]()
    if not changed.keys() & BATCH_FLAGS:  # these count per process, and there may be more or fewer now
        kept |= {name: earlier.args[name] for name in BATCH_SIZES}
    if not changed and _are_alike(machines, earlier.machines):
        kept |= earlier.planned
    return kept


def changes_since(start: ResumePoint, now: RunRecord) -> Changes:
    """Return the flags and data that changed since the checkpoint.

    Raises UserError for a change that would make the checkpoint, or the folder's logs, invalid.
    """
    if start.checkpoint is None:
        return {}
    earlier = start.checkpoint.record
    changes = _changes({"use_rslora": False, "quant_method": None} | earlier.args, now.args)  # newer than format 1
    for name in ("tuner_type", *(ADAPTER_FLAGS if now.args["tuner_type"] == "lora" else ())):
        if name == "quant_method" and name in changes:
            then, fix = ("with", "Pass") if changes[name]["from"] else ("without", "Leave out")
            raise UserError(
                f"{FLAG}: {start.checkpoint.path} was trained {then} --quant_method fp8, which changes the base "
                f"weights. {fix} that flag, or start anew with --adapters {start.checkpoint.path}."
            )
        if name in changes:
            raise UserError(
                f"{FLAG}: {start.checkpoint.path} was trained with --{name} {changes[name]['from']}, not "
                f"{now.args[name]}. Pass that value, or start anew from its weights with --model."
            )
    if not start.in_place and start.step >= now.args["max_steps"]:
        raise UserError(
            f"{FLAG}: a branch counts on from step {start.step}, and this run ends at step {now.args['max_steps']}. "
            "Raise --max_steps or --num_train_epochs."
        )
    for name in sorted(earlier.data.keys() & now.data.keys()):
        if earlier.data[name] != now.data[name]:
            if _is_in_folder_of(start.checkpoint.path, now):
                raise UserError(
                    f"The rows of {name} have changed, or others of them are used, since the checkpoint. Restore "
                    f"them, or branch the run: {FLAG} {start.checkpoint.path} with another --output_dir."
                )
            changes[f"rows of {name}"] = {"from": earlier.data[name], "to": now.data[name]}
    return changes | _changes({"processes": earlier.machines["ranks"]}, {"processes": now.machines["ranks"]})


def with_fingerprints(record: RunRecord, weights: InitialWeights, start: ResumePoint) -> RunRecord:
    """Return the record with fingerprints of the frozen weights. Raise UserError if the checkpoint had other weights.

    A branch may take another reference, by naming it. The weights of --adapters are replaced by the checkpoint's.
    """
    is_lora, has_reference = record.args["tuner_type"] == "lora", bool(record.args["beta"])
    model = fingerprint(weights.model.files) if is_lora or (has_reference and not weights.reference) else ""
    found = {BASE: model} if is_lora else {}
    if not is_lora and (carried := {each.name: each for each in weights.model.files.carried if each.shape}):
        found[CARRIED] = fingerprint(WeightFiles.of(carried))  # a resume takes these from --model too
    if has_reference:
        found[REFERENCE] = fingerprint(weights.reference.files) if weights.reference else model
        if weights.ref_adapters and weights.ref_lora:
            found[REFERENCE] += f" + {weights.ref_lora.scale:g} x {fingerprint(weights.ref_adapters)}"
    if start.checkpoint is None:
        return replace(record, fingerprints=found)
    earlier, path = start.checkpoint.record, start.checkpoint.path
    differing = [role for role in found if earlier.fingerprints.get(role, found[role]) != found[role]]
    if BASE in differing:
        raise UserError(
            f"{FLAG}: --model {record.args['model']} has other weights than the adapter in {path} was trained on, "
            f"which were then in {earlier.args['model']}. Give those weights. To move the adapter to another base, "
            f"start anew with --adapters {path}."
        )
    if CARRIED in differing:
        raise UserError(
            f"{FLAG}: --model {record.args['model']} has other untrained weights, such as a vision tower or the "
            f"routers' biases, than {path}. Give the model that was then in {earlier.args['model']}."
        )
    then, now = _reference_flags(earlier.args), _reference_flags(record.args)
    if REFERENCE in differing and (then == now or _is_in_folder_of(path, record)):
        raise UserError(
            f"{FLAG}: the KL reference, {now}, has other weights than {path} was trained with, which were then in "
            f"{then}. Give those weights. To change the reference, name the new one in --ref_model or --ref_adapters, "
            f"and branch the run: {FLAG} {path} with another --output_dir."
        )
    return replace(record, fingerprints=found)


def _reference_flags(args: dict[str, Any]) -> str:
    names = ["ref_model" if args["ref_model"] else "model", "ref_adapters"]
    return " ".join(f"--{name} {args[name]}" for name in names if args.get(name))


def _is_in_folder_of(checkpoint: Path, run: RunRecord) -> bool:
    return checkpoint.parent == Path(run.args["output_dir"]).expanduser().resolve()


def describe_start(start: ResumePoint, changes: Changes, steps: int) -> list[tuple[str, str]]:
    """Return the (label, text) lines about the resume for the start-up summary."""
    if start.checkpoint is None:
        return []
    finished = ": nothing is left to train, unless --max_steps is raised" if start.step >= steps else ""
    lines = [("resume", f"after step {start.step}, from {start.checkpoint.path}{finished}")]
    return lines + [("changed", f"{name}: {change['from']} -> {change['to']}") for name, change in changes.items()]


def check_nodes_agree(world: World, folder: RunFolder, start: ResumePoint, record: RunRecord) -> None:
    """Check that all nodes see the same output folder, checkpoint, data and model commits.

    All ranks call this together, before any weights load.
    """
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
                raise CollectiveError(f"Rank {rank} {fault}.")


def claim_folder(folder: RunFolder, start: ResumePoint, args: dict[str, Any], changes: Changes) -> None:
    """Prepare the output folder before the first log line: remove logs past the checkpoint, and write args.json."""
    if start.in_place:
        for step, path in checkpoints_in(folder.path).items():
            if step > start.step and path not in start.damaged:
                raise UserError(
                    f"Another job saved {path} while this one was starting. Start it again, with {FLAG} {AUTO}."
                )
        for path in start.damaged:
            set_aside(path)
        with suppress(OSError):  # reported after the next evaluation
            link_best(folder.path)
        folder.rewind(start.step, start.evaluated)
    else:
        folder.check_unused()  # again: another run may have come and gone since
    if start.checkpoint:
        folder.record_resume(start.checkpoint.path, start.step, changes, branch=not start.in_place)
    folder.write_args(args)


def _are_alike(machines: dict[str, Any], others: dict[str, Any]) -> bool:
    """Return whether two clusters are the same. Identical nodes report slightly different amounts of CPU memory."""
    host = "host_bytes"
    return machines | {host: 0} == others | {host: 0} and isclose(machines[host] or 0, others[host] or 0, rel_tol=0.01)


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> Changes:
    """Return the flags whose values differ. A flag that only one of the two releases knows is ignored."""
    return {
        name: {"from": earlier[name], "to": value}
        for name, value in now.items()
        if earlier.get(name, value) != value and name not in MAY_ALWAYS_CHANGE
    }
