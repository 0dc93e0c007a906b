"""Opens a model from a folder or by its Hub id.

Files are fetched one by one, by name, as `from_pretrained` does. `snapshot_download` would need the hub's file listing,
which a mirror may lack, and offline it needs every matching file.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from hybrid_grpo.errors import UserError, first_line, hub_error, may_pass, notify, remote_code_fix
from hybrid_grpo.models.config import INDEX_FILE, SINGLE_FILE, describe, read_config, read_json_object
from hybrid_grpo.models.fp8 import Fp8
from hybrid_grpo.models.spec import ModelSpec

# The files that describe a model, without its weights. Each checkpoint has copies of them.
# A vision-language model has these, which are only copied.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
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
    *PROCESSOR_FILES,
)
# What transformers asks a hub for by name. Only a hub that lists files shows the other METADATA_FILES.
USUAL_FILES = (
    *(name for name in METADATA_FILES if "*" not in name and name not in PROCESSOR_FILES),
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
)
TOKENIZER_CONFIG = "tokenizer_config.json"  # the last of USUAL_FILES to be fetched
PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the hub, and its folder in the hub cache."""

    name: str
    folder: Path
    flag: str  # the flag to name in error messages

    @classmethod
    def open(cls, name: str, commit: str | None, flag: str, first_of: Iterable[str] = ("config.json",)) -> "Snapshot":
        """Fetch the first of these files that the model has, at `commit` or else at the main branch."""
        errors = []
        for file in first_of:
            try:
                return cls(name, Path(hf_hub_download(name, file, revision=commit)).parent, flag)
            except Exception as error:  # the hub client passes on its HTTP library's errors
                errors.append(error)
        cause = _describe_error(errors[0])
        if commit:
            raise hub_error(
                f"{flag}: the checkpoint was trained with commit {commit} of {name}, and fetching that failed "
                f"({cause}). Run `hf download {name} --revision {commit}`, or give the model as a folder.",
                errors[0],
            ) from errors[0]
        raise hub_error(
            f"{flag}: {name} is no folder here, and fetching it from Hugging Face failed ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`.",
            errors[0],
        ) from errors[0]

    @property
    def commit(self) -> str:
        return self.folder.name

    def list_files(self) -> list[str]:
        """Return the names of the model's files, or none if the hub doesn't list them."""
        try:
            info = model_info(self.name, revision=self.commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception:  # offline, or a mirror. If the hub is down, the downloads say so
            return []
        return [file.rfilename for file in info.siblings or ()]

    def fetch(self, files: Iterable[str]) -> None:
        """Fetch files that the model must have."""
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(pool.map(self._fetch_required, files))

    def fetch_if_present(self, files: Iterable[str], *, or_cache: bool = False) -> None:
        """Fetch files that the model may lack. With `or_cache`, the cache decides if the hub is down."""
        for file in files:
            if try_to_load_from_cache(self.name, file, revision=self.commit) is not None:  # cached, or known to lack
                continue
            try:
                hf_hub_download(self.name, file, revision=self.commit)
            except Exception as error:
                status = _http_status(error)
                if status == 404 or constants.HF_HUB_OFFLINE:
                    continue
                broke_off = not (status or isinstance(error, EntryNotFoundError))  # or the disk failed
                if broke_off or (may_pass(error) and not or_cache):
                    raise self._download_error(file, error) from error
                notify(
                    f"{file} of {self.name} can't be fetched ({_describe_error(error)}), so it is taken not "
                    "to exist. HF_HUB_OFFLINE=1 uses the cache without asking the hub."
                )
                if status is None or may_pass(error):  # each further file would wait through the client's retries
                    return

    def fetch_metadata(self, *, or_cache: bool = False) -> None:
        """Fetch the configs and the tokenizer's files. As in transformers, a cached tokenizer does without the hub."""
        or_cache = or_cache or (self.folder / TOKENIZER_CONFIG).is_file()
        listed = [file for file in self.list_files() if any(fnmatch(file, pattern) for pattern in METADATA_FILES)]
        wanted, asked = {*USUAL_FILES, *listed}, set[str]()
        while wanted:
            self.fetch_if_present(sorted(wanted), or_cache=or_cache)
            asked |= wanted
            wanted = tokenizer_files(self.folder) - asked

    def _fetch_required(self, file: str) -> None:
        try:
            hf_hub_download(self.name, file, revision=self.commit)
        except Exception as error:
            raise self._download_error(file, error) from error

    def _download_error(self, file: str, error: Exception) -> UserError:
        return hub_error(
            f"{self.flag}: fetching {file} of {self.name} from Hugging Face failed ({_describe_error(error)}). "
            f"Check the network and the room in {constants.HF_HUB_CACHE}; a gated model needs `hf auth login`.",
            error,
        )


@dataclass(frozen=True)
class ModelSource:
    """An opened model: its folder, its config and its spec. The weights may not be downloaded yet."""

    name: str  # as the user gave it
    folder: Path
    config: PreTrainedConfig
    spec: ModelSpec
    commit: str | None = None  # on the hub; None for a folder

    @classmethod
    def open(cls, name: str, commit: str | None = None) -> "ModelSource":
        """Open a folder, or a hub id at `commit` or else at its main branch.

        Fetches no weights, so that a mistake is found before a long download.
        """
        folder = local_folder(name, commit, or_cache=True)  # the config is enough for `plan`
        if not (folder / "config.json").is_file():
            raise UserError(f"--model: {name} has no config.json. Give a model in the Hugging Face format.")
        config = read_config(folder)
        return cls(name, folder, config.get_text_config(), describe(config), folder.name if is_hub_id(name) else None)

    def quantized(self, method: str | None) -> "ModelSource":
        """Return the model with --quant_method applied. A checkpoint that is in FP8 already stays as it is."""
        return (
            replace(self, spec=replace(self.spec, quantization=Fp8()))
            if method and not self.spec.quantization
            else self
        )

    @property
    def portable_name(self) -> str:
        """The hub id, or an absolute path."""
        path = Path(self.name).expanduser()
        return str(path.resolve()) if path.is_dir() else self.name

    def fetch_weights(self) -> None:
        """Fetch the weights of the config's commit, even if the branch has moved since."""
        if self.commit is None:
            return
        snapshot = Snapshot.open(self.name, self.commit, "--model")
        self._complete_metadata()
        if self.spec.is_multimodal:
            snapshot.fetch_if_present([*PROCESSOR_FILES, "chat_template.json"])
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
        self._complete_metadata()
        fix = "Copy the tokenizer's files into that folder."
        if not any(self.folder.glob("tokenizer*")):  # transformers would make an empty one
            raise UserError(f"--model: {self.folder} has no tokenizer. {fix}")
        try:
            # Beside a tekken.json, transformers would otherwise wrap mistral-common, which has no chat template.
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code, mistral_format=False)
        except Exception as error:  # tokenizers raises plain Exception
            if advice := remote_code_fix(error):
                raise UserError(f"--model: the tokenizer of {self.folder} needs code of its own. {advice}") from error
            raise UserError(f"--model: can't load the tokenizer of {self.folder}: {error}. {fix}") from error

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
        """Return the EOS tokens of the tokenizer and of generation_config.json, whose other values are unused."""
        path = self.folder / "generation_config.json"
        listed = read_json_object(path).get("eos_token_id") if path.is_file() else self.config.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
        return tuple(sorted({token for token in ids if token is not None}))

    def _complete_metadata(self) -> None:
        """Fetch what `open` went without because the hub was down, or raise NetworkError."""
        if self.commit and self.folder.name == self.commit and not (self.folder / TOKENIZER_CONFIG).is_file():
            Snapshot(self.name, self.folder, "--model").fetch_metadata()


def local_folder(
    name: str, commit: str | None = None, first_of: tuple[str, ...] = ("config.json",), *, or_cache: bool = False
) -> Path:
    """Return the model's folder. For a hub id, fetch the first of `first_of` that exists, and the metadata."""
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    if not is_hub_id(name):
        raise UserError(f"--model: {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    snapshot = Snapshot.open(name, commit, "--model", first_of)
    snapshot.fetch_metadata(or_cache=or_cache)
    return snapshot.folder


def tokenizer_files(folder: Path) -> set[str]:
    """Return the files that tokenizer_config.json names, and the modules that those in the folder import.

    Runs no code.
    """
    path = folder / TOKENIZER_CONFIG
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


def is_hub_id(name: str) -> bool:
    """Return whether the name is a hub id, and not an existing or mistyped path."""
    return not (Path(name).expanduser().exists() or name.startswith((".", "/", "~")) or name.count("/") > 1)


def _http_error(error: Exception) -> Exception:
    """Return the HTTP error, which the client wraps in "not in the cache" unless the hub's own headers explain it."""
    cause = error.__cause__
    return cause if isinstance(error, EntryNotFoundError) and isinstance(cause, Exception) else error


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(_http_error(error), "response", None), "status_code", None)


def _describe_error(error: Exception) -> str:
    return first_line(_http_error(error))
