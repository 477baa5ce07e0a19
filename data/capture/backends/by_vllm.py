"""States from an unpatched vLLM, whose `extract_hidden_states` method leaves a file for each request."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle3_mla.data.capture.backends.by_server import ServerBackend
from eagle3_mla.data.capture.backends.interface import Advance, Captured, Job
from eagle3_mla.data.server_client import Client, Unavailable
from eagle3_mla.data.stores.tokens import Sample

APPEAR_SECONDS = 30.0  # a network file system may take this long to show a new file
_POLL_SECONDS = 0.02
_STALE_TIMEOUTS = 3
_NO_LAST_STREAM = (
    "On a GPU, vLLM 0.35 does not give the last layer's state of a target with sparse attention, and fails "
    "with this command. If your release does too, use capture.backend=sglang or streamed. "
)


class FromVllm(ServerBackend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.folder = (
            (self.settings.server_dir or job.recipe.features_dir / "incoming").expanduser().resolve()
        )

    def advice(self) -> str:
        return f"{_NO_LAST_STREAM if self.config.index else ''}{super().advice()}"

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        if self.settings.server_dir is None:  # a folder that the user named may hold other runs' files
            self._sweep()
        return super().run(samples, advance)

    def _sweep(self) -> None:
        """A request that timed out, or whose run was killed, leaves its file behind."""
        for path in self.folder.glob("*.safetensors*"):
            with suppress(OSError):
                if (
                    time.time() - path.stat().st_mtime
                    > _STALE_TIMEOUTS * self.settings.timeout + APPEAR_SECONDS
                ):
                    path.unlink()

    def command(self) -> list[str]:
        recipe = self.job.recipe
        speculation = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": self.streams}},
        }
        transfer = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(self.folder)},
        }
        command = ["vllm", "serve", recipe.target.model, "--no-enable-prefix-caching"]
        command += ["--max-model-len", str(min(recipe.data.max_length + 1, self.config.max_positions))]
        command += ["--speculative-config", json.dumps(speculation)]
        command += ["--kv-transfer-config", json.dumps(transfer)]
        if overrides := self.job.checkpoint.engine_overrides():
            command += ["--hf-overrides", json.dumps(overrides)]
        return command + ["--trust-remote-code"] * recipe.target.trust_remote_code

    async def states(self, client: Client, tokens: list[int]) -> Tensor:
        body: dict[str, Any] = {"prompt": tokens, "max_tokens": 1, "temperature": 0}
        if self.settings.model:
            body["model"] = self.settings.model
        for _ in range(self.settings.retries + 1):
            path = await client.post(f"{self.url}/v1/completions", body, self._path_in)
            if tensors := await self._collect(path):
                states = self.check_shape(tensors["hidden_states"], len(tokens), len(self.streams))
                if tensors["token_ids"].tolist() != tokens:
                    raise self.mismatch("gave the states of other tokens than were sent")
                return states
        raise Unavailable(f"it did not write its states to {self.folder}, which may be full")

    def _path_in(self, response: dict[str, Any]) -> Path:
        transfer = response.get("kv_transfer_params")
        name = transfer.get("hidden_states_path") if isinstance(transfer, dict) else None
        if not isinstance(name, str):
            raise self.mismatch("does not extract hidden states")
        path = Path(name).resolve()
        # The file is deleted after reading, so a server must not be able to name just any.
        if path.parent != self.folder or path.suffix != ".safetensors":
            raise self.mismatch(f"writes to {name!r}, but capture.server_dir is {self.folder}")
        return path

    async def _collect(self, path: Path) -> dict[str, Tensor] | None:
        """The reply can come before the file. vLLM frees the lock even if its write has failed."""
        lock, start = Path(f"{path}.lock"), time.monotonic()
        try:
            while (waited := time.monotonic() - start) < self.settings.timeout:
                if lock.exists():
                    if _is_free(lock):
                        return await asyncio.to_thread(_read, path)
                elif tensors := await asyncio.to_thread(_read, path):
                    return tensors
                elif waited > APPEAR_SECONDS and not path.exists():
                    break
                await asyncio.sleep(_POLL_SECONDS)
            if not (lock.exists() or path.exists()):
                raise self.mismatch(f"wrote {path}, which is not seen here: both need to share that folder")
            return None
        finally:
            self._delete(path, lock)

    def _delete(self, *paths: Path) -> None:
        try:
            for path in paths:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise self.mismatch(f"wrote {error.filename}, which this user may not delete") from error


def _is_free(lock: Path) -> bool:
    import fcntl  # not on Windows, where there is no vLLM either

    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _read(path: Path) -> dict[str, Tensor] | None:
    """Copies: a mapping would not survive the file's deletion on a network file system."""
    try:
        tensors = load_file(path)
        return {name: tensors[name].clone() for name in ("hidden_states", "token_ids")}
    except (SafetensorError, OSError, KeyError):
        return None
