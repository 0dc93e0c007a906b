"""The model that a run starts from, as a local folder."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.models.config import describe, read_config, read_json_object
from hybrid_grpo.models.hub import Snapshot, is_hub_id
from hybrid_grpo.runtime.errors import UserError, remote_code_fix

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
# What transformers asks a hub for by name. Only a hub that lists files shows the other METADATA_FILES.
USUAL_FILES = (
    *(name for name in METADATA_FILES if "*" not in name),
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
)
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user gave it
    folder: Path
    config: PreTrainedConfig
    architecture: Architecture
    commit: str | None = None  # on the hub; None for a folder

    @classmethod
    def open(cls, name: str, commit: str | None = None) -> "ModelSource":
        """Open a folder, or a hub id at `commit` or else at its main branch.

        Fetches no weights, so that a mistake is found before a long download.
        """
        folder = local_folder(name, commit)
        if not (folder / "config.json").is_file():
            raise UserError(f"--model: {name} has no config.json. Give a model in the Hugging Face format.")
        config = read_config(folder)
        return cls(name, folder, config, describe(config), folder.name if is_hub_id(name) else None)

    @property
    def portable_name(self) -> str:
        """A hub id, or a path that holds in any working directory."""
        path = Path(self.name).expanduser()
        return str(path.resolve()) if path.is_dir() else self.name

    def fetch_weights(self) -> None:
        """Fetch the weights of the config's commit, even if the branch has moved since."""
        if self.commit is None:
            return
        snapshot = Snapshot.open(self.name, self.commit, "--model")
        single, index = snapshot.folder / SINGLE_FILE, snapshot.folder / INDEX_FILE
        for path in (single, index):
            if not (single.is_file() or index.is_file()):
                snapshot.fetch_if_present([path.name])
        if single.is_file():
            return
        if not index.is_file():
            raise UserError(
                f"--model: found neither {SINGLE_FILE} nor {INDEX_FILE} of {self.name}, in the cache or on the hub. "
                f"Run `hf download {self.name}` with a network. If it has no safetensors, load it with transformers "
                "and call save_pretrained()."
            )
        snapshot.fetch(sorted(set(read_json_object(index).get("weight_map", {}).values())))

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


def local_folder(name: str, commit: str | None = None, first_of: tuple[str, ...] = ("config.json",)) -> Path:
    """Return the model's folder. For a hub id, fetch the first of `first_of` that exists, and the metadata."""
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    if not is_hub_id(name):
        raise UserError(f"--model: {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    snapshot = Snapshot.open(name, commit, "--model", first_of)
    listed = [file for file in snapshot.list_files() if any(fnmatch(file, pattern) for pattern in METADATA_FILES)]
    wanted, asked = {*USUAL_FILES, *listed}, set[str]()
    while wanted:
        snapshot.fetch_if_present(sorted(wanted))
        asked |= wanted
        wanted = tokenizer_files(snapshot.folder) - asked
    return snapshot.folder


def tokenizer_files(folder: Path) -> set[str]:
    """Return the files that tokenizer_config.json names, and the modules that those in the folder import.

    Runs no code.
    """
    path = folder / "tokenizer_config.json"
    config = read_json_object(path) if path.is_file() else {}
    classes = config.get("auto_map") or {}
    if isinstance(classes, dict):  # older files hold the list itself
        classes = classes.get("AutoTokenizer") or []
    # "repository--module.Class" is in another repository, from which transformers fetches it.
    modules = [name.rpartition(".")[0] for name in classes if name and "--" not in name]
    files = set(config.get("fast_tokenizer_files") or ())
    while modules:
        if (file := f"{modules.pop()}.py") not in files:
            files.add(file)
            modules += get_relative_imports(folder / file) if (folder / file).is_file() else []
    return {file for file in files if Path(file).name == file}
