"""Hands a trained model on without its run: to the Hugging Face Hub with a model card, or to another folder."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCardData, get_token

from hybrid_grpo.checkpoint.write import copy_metadata, read_metadata
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.errors import UserError, first_line, hub_error
from hybrid_grpo.models.config import INDEX_FILE, SINGLE_FILE
from hybrid_grpo.models.source import is_hub_id
from hybrid_grpo.resharding.peft_io import ADAPTER_CONFIG, ADAPTER_FILE
from hybrid_grpo.resharding.safetensors_io import CARRIED_FILE

CARD = "README.md"
WEIGHT_FILES = (SINGLE_FILE, "model-*-of-*.safetensors", CARRIED_FILE, INDEX_FILE, ADAPTER_CONFIG, ADAPTER_FILE)
CARD_FLAGS = ("tuner_type", "loss_type", "beta", "learning_rate", "global_batch_size", "num_generations", "max_steps")


def check_token(settings: OutputSettings) -> None:
    """Raise UserError if --push_to_hub has no token. Doesn't ask the hub."""
    if settings.push_to_hub:
        _saved_token()


@dataclass(frozen=True)
class HubRepo:
    """A model repository that exists."""

    id: str
    api: HfApi

    @classmethod
    def create(cls, settings: OutputSettings, token: str | None = None) -> "HubRepo":
        """Create the repository that the settings name, unless it exists."""
        name = settings.hub_model_id or Path(str(settings.output_dir)).expanduser().resolve().name
        api = HfApi(token=token or _saved_token())
        try:
            return cls(api.create_repo(name, private=settings.hub_private_repo, exist_ok=True).repo_id, api)
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise hub_error(
                f"--push_to_hub: the repository {name} can't be created ({first_line(error)}). Check the network, "
                "--hub_model_id, and that the token may write there.",
                error,
            ) from error

    def upload(self, folder: Path, card: str, message: str | None = None, revision: str | None = None) -> CommitInfo:
        """Upload the model in `folder` and its card as one commit. Optimizer state, logs and completions stay here."""
        try:
            files = [CommitOperationAdd(name, folder / name) for name in _model_files(folder)]
            files.append(CommitOperationAdd(CARD, card.encode()))
            return self.api.create_commit(
                self.id, files, commit_message=message or "End of training", revision=revision
            )
        except Exception as error:
            raise hub_error(
                f"Uploading to {self.id} failed ({first_line(error)}). The model is saved in {folder}. To try again: "
                + _upload_command(self.id, folder),
                error,
            ) from error


def model_card(
    name: str, settings: ResolvedSettings | None, dataset: str | None = None, tags: Sequence[str] = ()
) -> str:
    """Return the text of a README.md. It names the base model only by a hub id, never by a path on this machine."""
    flags: Mapping[str, object] = settings.flat() if settings else {}
    base = settings.model.model if settings and is_hub_id(settings.model.model) else None
    data = ModelCardData(
        base_model=base,
        datasets=dataset if dataset and is_hub_id(dataset) else None,
        library_name="peft" if flags.get("tuner_type") == "lora" else "transformers",
        pipeline_tag="text-generation",
        tags=[*dict.fromkeys(["grpo", "hybrid-grpo", *tags])],
    )
    lines = ["---", data.to_yaml(), "---", "", f"# {name}", ""]
    lines.append(f"This model was trained{f' from `{base}`' if base else ''} with GRPO, by hybrid-grpo.")
    if flags:
        lines += ["", "| Setting | Value |", "| --- | --- |", *(f"| `{flag}` | {flags[flag]} |" for flag in CARD_FLAGS)]
    return "\n".join(lines) + "\n"


def copy_model(checkpoint: Path, folder: Path) -> None:
    """Copy a checkpoint's model to `folder`, without its optimizer state.

    A model replaces the model that is there. An adapter leaves it, since it may be the adapter's base.
    """
    if folder.samefile(checkpoint):
        return
    is_adapter = (checkpoint / ADAPTER_FILE).is_file()
    for name in _weight_files(folder):
        if not is_adapter or name in (ADAPTER_CONFIG, ADAPTER_FILE):
            (folder / name).unlink()
    copy_metadata(checkpoint, folder)
    for name in _weight_files(checkpoint):
        shutil.copyfile(checkpoint / name, folder / name)


def _weight_files(folder: Path) -> list[str]:
    return [path.name for pattern in WEIGHT_FILES for path in folder.glob(pattern)]


def _model_files(folder: Path) -> list[str]:
    return sorted({*read_metadata(folder), *_weight_files(folder)})


def _upload_command(repo: str, folder: Path) -> str:
    """Return an `hf upload` command for the model's files alone."""
    patterns = sorted({*read_metadata(folder), *(name for name in WEIGHT_FILES if any(folder.glob(name)))})
    return f"hf upload {quote(repo)} {quote(str(folder))} ." + "".join(f" --include {quote(name)}" for name in patterns)


def _saved_token() -> str:
    if not (token := get_token()):
        raise UserError(
            "--push_to_hub needs a Hugging Face token that may write. Run `hf auth login`, or set HF_TOKEN."
        )
    return token
