"""The files of a model or head, in a folder or on the Hub."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, SafetensorsParsingError
from huggingface_hub.utils import disable_progress_bars

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.model.storage.hub_requests import HubOffline, ask_hub
from eagle3_mla.recipe.hub import HUB_NAME
from eagle3_mla.revision import split_revision, with_revision

Answer = TypeVar("Answer")


class ModelFiles:
    """The files of a model.

    From the Hub, each file is downloaded when it is first asked for, and all from the same commit.
    """

    def __init__(self, source: str | Path) -> None:
        self.name, self.revision = split_revision(str(source))
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        self._download_sizes: dict[tuple[str, ...], int | None] = {}
        self._was_offline = False
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(self.name)):
            raise UserError(f"{source} is neither a folder nor a Hub name of the form ORG/NAME.")
        if self.folder and self.revision:
            raise UserError(f"{self.name} is a folder, which has no revision {self.revision}.")

    @property
    def source(self) -> str:
        """What opens the same files again."""
        return with_revision(self.name, self.revision)

    def on_disk(self, file: str) -> Path | None:
        """Return the file's path if it can be read without a download."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        return Path(cached) if isinstance(cached := self._cached(file), str) else None

    def find(self, file: str) -> Path | None:
        """Return the file's path, or None if the model has no such file."""
        if self.folder is not None:
            return self.on_disk(file)
        if self._is_commit and self._cached(file) is not None:
            return self.on_disk(file)  # the cache knows the file, or that this commit lacks it
        try:
            found = self._ask(file, lambda: hf_hub_download(self.name, file, revision=self.revision))
        except HubOffline as error:
            if self._is_known_absent(file):
                return None
            if not self._is_known_model:
                raise UserError(f"{self.name} is not a folder here. {error}") from error
            raise UserError(
                f"The Hub is out of reach, and {file} of {self.name} is neither cached nor known to be "
                "absent. Run the command once with a connection, or give a folder that holds the whole model."
            ) from error
        except UserError as error:
            if self._is_known_model:
                raise
            raise UserError(f"{self.name} is not a folder here. {error}") from error
        if found is None:
            return None
        self.revision = Path(found).parents[len(PurePosixPath(file).parts) - 1].name  # snapshots/COMMIT/
        return Path(found)

    def remote_header(self, file: str) -> dict[str, dict[str, Any]] | None:
        """Return the type and shape of each tensor in a safetensors file on the Hub, without its download.

        None if there is no such file. Raises `HubOffline` if that cannot be known.
        """
        if self.folder is not None:
            return None
        try:
            header = self._ask(
                file, lambda: HfApi().parse_safetensors_file_metadata(self.name, file, revision=self.revision)
            )
        except SafetensorsParsingError as error:
            raise UserError(f"{file} of {self.name} is damaged on the Hub: {error}") from error
        if header is None:
            return None
        return {name: {"dtype": t.dtype, "shape": t.shape} for name, t in header.tensors.items()}

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise UserError(f"{self.name} has no {file}.")
        return path

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.require(file))

    def optional_json(self, file: str) -> dict[str, Any]:
        path = self.find(file)
        return read_json(path) if path else {}

    def fetch(self, files: Iterable[str]) -> None:
        """Download those of `files` that are not here yet, several at a time."""
        if patterns := self._absent(files):
            ask_hub(
                f"The weights of {self.name}",
                lambda: snapshot_download(self.name, revision=self.revision, allow_patterns=patterns),
            )

    def download_size(self, files: Iterable[str]) -> int | None:
        """Return the bytes that `fetch` would download, or None if the Hub cannot be asked."""
        if not (patterns := tuple(self._absent(files))):
            return 0
        if patterns not in self._download_sizes:
            self._download_sizes[patterns] = None
            with suppress(OSError), disable_progress_bars():
                listed = snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns), dry_run=True
                )
                self._download_sizes[patterns] = sum(
                    file.file_size or 0 for file in listed if file.will_download
                )
        return self._download_sizes[patterns]

    @property
    def _is_known_model(self) -> bool:
        """Whether the cache holds its config. If not, the name may be a mistyped folder."""
        return bool(self.on_disk("config.json") or self.on_disk("params.json"))

    @property
    def _is_commit(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))

    def _cached(self, file: str) -> object:
        return try_to_load_from_cache(self.name, file, revision=self.revision)

    def _is_known_absent(self, file: str) -> bool:
        """Return whether the cache holds the file's 404, or a list of the commit's files without it."""
        cached = self._cached(file)
        if cached is not None:
            return not isinstance(cached, str)
        try:
            return all(each.path != file for each in get_cached_repo_tree(self.name, revision=self.revision))
        except CachedRepoTreeNotFoundError:
            return False

    def _ask(self, file: str, request: Callable[[], Answer]) -> Answer | None:
        """Ask the Hub for a file.

        Once this model's files have been out of reach, each further one is tried once.
        """
        try:
            return ask_hub(f"{file} of {self.source}", request, retry=not self._was_offline)
        except HubOffline:
            self._was_offline = True
            raise

    def _absent(self, files: Iterable[str]) -> list[str]:
        """Return patterns for the files of a Hub model that the cache does not have."""
        return [] if self.folder else [glob.escape(file) for file in files if not self.on_disk(file)]


@contextmanager
def reading_config(what: str) -> Iterator[None]:
    """Turn a missing key or a wrong value into an error that names `what`, as in "config.json of X"."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"The {what} has no {error.args[0]}.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"The {what} has a wrong value: {error}.") from error
