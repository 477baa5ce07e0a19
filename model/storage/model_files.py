"""The files of a model or head, in a folder or on the Hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.hub import HUB_NAME


class ModelFiles:
    """From the Hub, each file is downloaded when it is first asked for."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None
        self._download_sizes: dict[tuple[str, ...], int | None] = {}
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(self.name)):
            raise UserError(f"{name} is neither a folder nor a Hub name of the form ORG/NAME.")

    def on_disk(self, file: str) -> Path | None:
        """The file's path if it can be read without a download."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        cached = try_to_load_from_cache(self.name, file)
        return Path(cached) if isinstance(cached, str) else None

    def find(self, file: str) -> Path | None:
        """The file's path, or None if the model has no such file."""
        if self.folder is not None:
            return self.on_disk(file)
        try:
            return Path(hf_hub_download(self.name, file))
        except LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the Hub's error code, so the client takes it for a failed connection.
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None
            # The Hub is out of reach. A model that was downloaded before still works.
            if self.on_disk("config.json") or self.on_disk("params.json"):
                return None
            raise self._unreachable(error) from error
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from error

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
            try:
                snapshot_download(self.name, allow_patterns=patterns)
            except (OSError, ValueError) as error:
                raise self._unreachable(error) from error

    def download_size(self, files: Iterable[str]) -> int | None:
        """The bytes that `fetch` would download, or None if the Hub cannot be asked."""
        if not (patterns := tuple(self._absent(files))):
            return 0
        if patterns not in self._download_sizes:
            self._download_sizes[patterns] = None
            with suppress(OSError), disable_progress_bars():
                listed = snapshot_download(self.name, allow_patterns=list(patterns), dry_run=True)
                self._download_sizes[patterns] = sum(
                    file.file_size or 0 for file in listed if file.will_download
                )
        return self._download_sizes[patterns]

    def _absent(self, files: Iterable[str]) -> list[str]:
        """Patterns for the files of a Hub model that the cache does not have."""
        return [] if self.folder else [glob.escape(file) for file in files if not self.on_disk(file)]

    def _unreachable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.name} is not a folder here and could not be fetched from the Hub "
            f"({type(error).__name__}). Check the name and network; a private model needs `hf auth login`."
        )


@contextmanager
def reading_config(what: str) -> Iterator[None]:
    """Turn a missing key or a wrong value into an error that names `what`, as in "config.json of X"."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"The {what} has no {error.args[0]}.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"The {what} has a wrong value: {error}.") from error
