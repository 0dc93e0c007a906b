"""The model that a run starts from, as a local folder."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.models.config import describe, read_config, read_json_object
from hybrid_grpo.runtime.errors import UserError, first_line, remote_code_fix

# All that describes a model except its weights. Checkpoints carry copies.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "tokenization_*.py",  # run only with --trust_remote_code
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user gave it
    folder: Path
    config: PreTrainedConfig
    architecture: Architecture

    @classmethod
    def open(cls, name: str) -> "ModelSource":
        """Fetches no weights, so that a mistake is found before a long download."""
        folder = local_folder(name, METADATA_FILES)
        if not (folder / "config.json").is_file():
            raise UserError(f"--model: {name} has no config.json. Give a model in the Hugging Face format.")
        config = read_config(folder)
        return cls(name, folder, config, describe(config))

    @property
    def portable_name(self) -> str:
        """A hub id, or a path that holds in any working directory."""
        path = Path(self.name).expanduser()
        return str(path.resolve()) if path.is_dir() else self.name

    def fetch_weights(self) -> None:
        if not Path(self.name).expanduser().is_dir():
            # A snapshot's folder is named for its commit: the weights match the config even if the branch has moved.
            local_folder(self.name, WEIGHT_FILES, revision=self.folder.name)

    def load_tokenizer(self, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
        fix = "Copy the tokenizer's files into that folder."
        if not any(self.folder.glob("tokenizer*")):  # transformers would make an empty one
            raise UserError(f"--model: {self.folder} has no tokenizer. {fix}")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # tokenizers raises plain Exception
            if advice := remote_code_fix(error):
                raise UserError(f"--model: the tokenizer of {self.folder} needs code of its own. {advice}") from error
            raise UserError(f"--model: can't load the tokenizer of {self.folder}: {error}. {fix}") from error

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
        """The tokenizer's end token and those of generation_config.json, the only values taken from that file."""
        path = self.folder / "generation_config.json"
        listed = read_json_object(path).get("eos_token_id") if path.is_file() else self.config.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
        return tuple(sorted({token for token in ids if token is not None}))


def local_folder(name: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"--model: {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), revision=revision))
    except Exception as error:  # the hub client passes on its HTTP library's errors
        cause = first_line(error)
        raise UserError(
            f"--model: {name} is no folder here, and fetching it from Hugging Face failed ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error
