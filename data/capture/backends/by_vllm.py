"""States from an unpatched vLLM, whose `extract_hidden_states` method leaves a file for each request."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle3_mla.data.capture.backends.by_server import ServerBackend
from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback
from eagle3_mla.data.capture.backends.server_commands import STATES_PREFIX, states_name, vllm_folder
from eagle3_mla.data.server_client import VLLM_IMAGE_ROUTE, Client, ServerUnavailable, vllm_image_body
from eagle3_mla.data.server_pool import Prompt, ServerMismatch
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.model.vision.processors import load_processor

APPEAR_SECONDS = 30.0  # a network file system may take this long to show a new file
_POLL_SECONDS = 0.02
_STALE_TIMEOUTS = 3  # a file older than this many time-outs belongs to no request in flight


class VllmBackend(ServerBackend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.folder = vllm_folder(job.recipe)
        self._processor = None
        if job.has_images:
            target = job.target
            tokenizer = load_tokenizer(target.files.source, job.recipe.target.trust_remote_code)
            self._processor = load_processor(target.files, job.recipe.target.image_options, tokenizer)

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        if self.settings.server_dir is None:  # a folder that the user named may hold other runs' files
            self._delete_stale_files()
        return super().run(samples, advance)

    def _delete_stale_files(self) -> None:
        """Delete the files that timed-out requests and killed runs left behind."""
        oldest_in_use = time.time() - _STALE_TIMEOUTS * self.settings.timeout - APPEAR_SECONDS
        for path in self.folder.glob("*.safetensors*"):
            with suppress(OSError):
                if path.stat().st_mtime < oldest_in_use:
                    path.unlink()

    async def ask(self, client: Client, prompt: Prompt, is_first: bool) -> Tensor:
        route, body, tokens = await anyio.to_thread.run_sync(self._request, prompt)
        if self.settings.model:
            body["model"] = self.settings.model
        try:
            path = await client.post(client.root_url + route, body, self._path_in)
        except UserError as error:
            if route == VLLM_IMAGE_ROUTE:
                raise ServerMismatch(
                    f"refused images, as it does without --enable-scale-out: {error}".rstrip(".")
                ) from None
            raise
        if not (tensors := await self._collect(path)):
            raise ServerUnavailable(f"it did not write its states to {self.folder}, which may be full")
        if route == VLLM_IMAGE_ROUTE and tensors["token_ids"].tolist() != tokens:
            raise ServerMismatch(
                f"made other tokens of a prompt with images ({len(tensors['token_ids']):,} in place of "
                f"{len(tokens):,}). Its processor's options must be those of target.image_options"
            )
        states = self.check_shape(tensors["hidden_states"], len(tokens), len(self.state_ids))
        if tensors["token_ids"].tolist() != tokens:
            raise ServerMismatch("gave the states of other tokens than were sent")
        if is_first:
            await self._check_ids(client)
        return states[: len(prompt.tokens)]

    def _request(self, prompt: Prompt) -> tuple[str, dict[str, Any], list[int]]:
        """Return the route and body for a prompt, and the token ids that vLLM must make of them.

        These are more than the prompt's if it ends inside an image, since vLLM takes only whole ones.
        """
        tokens = prompt.tokens.tolist()
        sampling = {"max_tokens": 1, "temperature": 0}
        processor = self._processor
        if not (processor and (images := processor.seen_in(tokens, prompt.images))):
            return "/v1/completions", {"prompt": tokens, **sampling}, tokens
        body = vllm_image_body(processor.for_vllm(tokens, images), images, sampling)
        whole = processor.expanded(processor.collapsed(tokens, images), images)
        return VLLM_IMAGE_ROUTE, body, processor.with_placeholders(whole)

    async def _check_ids(self, client: Client) -> None:
        """Refuse a server that was started by the command for other layers, whose states have our shape."""
        listed = await client.get_optional(f"{client.root_url}/v1/models")
        names = re.findall(rf"{STATES_PREFIX}\d+(?:-\d+)*", json.dumps(listed))
        if names and states_name(self.state_ids) not in names:
            given = names[0].removeprefix(STATES_PREFIX).replace("-", ", ")
            raise ServerMismatch(f"captures the layers [{given}], and {self.state_ids} are needed")

    def _path_in(self, response: dict[str, Any]) -> Path:
        transfer = response.get("kv_transfer_params")
        name = transfer.get("hidden_states_path") if isinstance(transfer, dict) else None
        if not isinstance(name, str):
            raise ServerMismatch("does not extract hidden states")
        path = Path(name).resolve()
        # The file is deleted after reading, so a server must not be able to name one outside the folder.
        if path.parent != self.folder or path.suffix != ".safetensors":
            raise ServerMismatch(f"writes to {name!r}, but capture.server_dir is {self.folder}")
        return path

    async def _collect(self, path: Path) -> dict[str, Tensor] | None:
        """Wait for the file, read it and delete it. None if vLLM failed to write it.

        The reply can come before the file is whole. vLLM holds a lock while it writes, and frees it even if
        the write has failed.
        """
        lock = Path(f"{path}.lock")
        start = time.monotonic()
        try:
            while (waited := time.monotonic() - start) < self.settings.timeout:
                if lock.exists():
                    if _is_free(lock):
                        return await anyio.to_thread.run_sync(_read, path)
                elif tensors := await anyio.to_thread.run_sync(_read, path):
                    return tensors
                elif waited > APPEAR_SECONDS and not path.exists():
                    break
                await anyio.sleep(_POLL_SECONDS)
            if not (lock.exists() or path.exists()):
                raise ServerMismatch(f"wrote {path}, which is not seen here: both need to share that folder")
            return None
        finally:
            self._delete(path, lock)

    def _delete(self, *paths: Path) -> None:
        try:
            for path in paths:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise ServerMismatch(f"wrote {error.filename}, which this user may not delete") from error


def _is_free(lock: Path) -> bool:
    import fcntl  # not on Windows, where there is no vLLM either

    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _read(path: Path) -> dict[str, Tensor] | None:
    """Return the file's tensors, or None if it cannot be read.

    The tensors are copied: on a network file system a memory map does not survive the file's deletion.
    """
    try:
        tensors = load_file(path)
        return {name: tensors[name].clone() for name in ("hidden_states", "token_ids")}
    except (SafetensorError, OSError, KeyError):
        return None
