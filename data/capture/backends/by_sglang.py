"""States from an unpatched SGLang, which puts them in its reply."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.by_server import ServerBackend
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.backends.server_commands import sglang_layer_ids
from eagle3_mla.data.server_client import Client, ServerUnavailable
from eagle3_mla.data.server_pool import Prompt, ServerMismatch

_IDS_SETTING = "return_aux_hidden_state_layer_ids"


class SglangBackend(ServerBackend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.ids = sglang_layer_ids(self.config, job.settings.aux_layers)

    async def ask(self, client: Client, prompt: Prompt, is_first: bool) -> Tensor:
        tokens = prompt.tokens.tolist()
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_hidden_states": True,
            "return_prompt_token_ids": True,
        }
        url = f"{client.root_url}/generate"
        states = await client.post(url, body, lambda reply: self._read(reply, tokens))
        if is_first:  # after an answer, so that a server that is still starting does not escape it
            await self._check_ids(client)
        return self.check_shape(states, len(tokens), len(self.ids))[:, -len(self.state_ids) :]

    async def _check_ids(self, client: Client) -> None:
        """Verify the server's layer ids.

        A server that captures other layers gives states of the right shape, so ask it for its setting.
        """
        info = await client.get_optional(f"{client.root_url}/server_info")
        ids = info.get(_IDS_SETTING, self.ids) if isinstance(info, dict) else self.ids
        if ids != self.ids:
            raise ServerMismatch(f"captures the layers {json.dumps(ids)}, and {self.ids} are needed")

    def _read(self, reply: dict[str, Any], tokens: list[int]) -> Tensor:
        details = reply.get("meta_info")
        if not isinstance(details, dict) or not details.get("hidden_states"):
            raise ServerMismatch("returned no hidden states")
        if details.get("prompt_tokens") != len(tokens) or reply.get("prompt_token_ids", tokens) != tokens:
            raise ServerMismatch("gave the states of other tokens than were sent")
        try:  # the first entry is the prefill's. A NaN arrives as null, and becomes a NaN again
            return torch.from_numpy(np.array(details["hidden_states"][0], dtype=np.float32, ndmin=2))
        except (ValueError, TypeError, KeyError):
            raise ServerUnavailable("its hidden states are no table of numbers") from None
