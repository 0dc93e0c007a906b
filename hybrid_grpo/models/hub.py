"""Fetches a model's files from the Hugging Face Hub by name, as `from_pretrained` does.

`snapshot_download` would need the hub's listing, which a mirror may lack, and offline it needs every matching file.
"""

import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from hybrid_grpo.runtime.errors import UserError, first_line

PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the hub, and its folder in the hub cache."""

    name: str
    folder: Path
    flag: str  # that errors name

    @classmethod
    def open(cls, name: str, commit: str | None, flag: str, first_of: Iterable[str] = ("config.json",)) -> "Snapshot":
        """Fetch the first of these files that the model has, at `commit` or else at the main branch."""
        errors = []
        for file in first_of:
            try:
                return cls(name, Path(hf_hub_download(name, file, revision=commit)).parent, flag)
            except Exception as error:  # the hub client passes on its HTTP library's errors
                errors.append(error)
        cause = _describe(errors[0])
        if commit:
            raise UserError(
                f"{flag}: the checkpoint was trained with commit {commit} of {name}, and fetching that failed "
                f"({cause}). Run `hf download {name} --revision {commit}`, or give the model as a folder."
            ) from errors[0]
        raise UserError(
            f"{flag}: {name} is no folder here, and fetching it from Hugging Face failed ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`."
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

    def fetch_if_present(self, files: Iterable[str]) -> None:
        """Fetch files that the model may lack. As in transformers, the cache decides if the hub fails."""
        for file in files:
            if try_to_load_from_cache(self.name, file, revision=self.commit) is not None:  # cached, or known to lack
                continue
            try:
                hf_hub_download(self.name, file, revision=self.commit)
            except Exception as error:
                status = _status(error)
                if status == 404 or constants.HF_HUB_OFFLINE:
                    continue
                if not (status or isinstance(error, EntryNotFoundError)):  # a download broke off, or the disk failed
                    raise self._failure(file, error) from error
                print(
                    f"notice   {file} of {self.name} can't be fetched ({_describe(error)}), so it is taken not to "
                    "exist. HF_HUB_OFFLINE=1 uses the cache without asking the hub.",
                    file=sys.stderr,
                )
                if status is None:  # no answer: each further file would wait through the client's retries
                    return

    def _fetch_required(self, file: str) -> None:
        try:
            hf_hub_download(self.name, file, revision=self.commit)
        except Exception as error:
            raise self._failure(file, error) from error

    def _failure(self, file: str, error: Exception) -> UserError:
        return UserError(
            f"{self.flag}: fetching {file} of {self.name} from Hugging Face failed ({_describe(error)}). "
            f"Check the network and the room in {constants.HF_HUB_CACHE}; a gated model needs `hf auth login`."
        )


def is_hub_id(name: str) -> bool:
    """Return whether the name is no path, existing or mistyped."""
    return not (Path(name).expanduser().exists() or name.startswith((".", "/", "~")) or name.count("/") > 1)


def _cause(error: Exception) -> Exception:
    """Return the HTTP error, which the client wraps in "not in the cache" unless the hub's own headers explain it."""
    cause = error.__cause__
    return cause if isinstance(error, EntryNotFoundError) and isinstance(cause, Exception) else error


def _status(error: Exception) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _describe(error: Exception) -> str:
    return first_line(_cause(error))
