"""States from an unpatched SGLang, which puts them in its reply."""

import json
from typing import Any

import httpx
import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.by_server import ServerBackend
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.server_client import Client, Unavailable
from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage import mistral

_NO_LAST_STREAM = (mistral.TYPE, "glm4_moe_lite")
_IDS_SETTING = "return_aux_hidden_state_layer_ids"


class FromSglang(ServerBackend):
    """SGLang takes no id above N - 1, and adds 1 to all ids only if the first is 1.

    So the stream after the last layer can be had only together with stream 2, wanted or not.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        deepseek = (
            isinstance(self.config.attention, MLAShape) and self.config.model_type not in _NO_LAST_STREAM
        )
        if not deepseek or self.streams[0] < 2:
            raise UserError(
                "SGLang gives the last layer's state only for DeepSeek, Kimi and GLM-5, with aux layers from "
                "2 on. Choose another capture.backend."
            )
        self.ids = [stream - 1 for stream in sorted({2, *self.streams})]

    def command(self) -> list[str]:
        target = self.job.recipe.target
        command = ["python", "-m", "sglang.launch_server", "--model-path", target.model]
        command += ["--enable-return-aux-hidden-states", "--speculative-algorithm", "EAGLE3"]
        command += ["--return-aux-hidden-state-layer-ids", *map(str, self.ids)]
        # It returns states only for the tokens of a request's last prefill pass.
        command += ["--disable-radix-cache", "--chunked-prefill-size", "-1"]
        if overrides := self.job.checkpoint.engine_overrides():
            command += ["--json-model-override-args", json.dumps(overrides)]
        return command + ["--trust-remote-code"] * target.trust_remote_code

    async def states(self, client: Client, tokens: list[int]) -> Tensor:
        if not self.checked:
            await self._check_ids(client)
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_hidden_states": True,
            "return_prompt_token_ids": True,
        }
        states = await client.post(f"{self.url}/generate", body, lambda reply: self._read(reply, tokens))
        return self.check_shape(states, len(tokens), len(self.ids))[:, -len(self.streams) :]

    async def _check_ids(self, client: Client) -> None:
        """Other layers would give states of the right shape. A gateway may hide this endpoint."""
        try:
            response = await client.http.get(f"{self.url}/server_info", timeout=self.settings.timeout)
            ids = response.json()[_IDS_SETTING]
        except (httpx.HTTPError, ValueError, KeyError, TypeError):
            return
        if ids != self.ids:
            raise self.mismatch(f"captures the layers {json.dumps(ids)}, and {self.ids} are needed")

    def _read(self, reply: dict[str, Any], tokens: list[int]) -> Tensor:
        details = reply.get("meta_info")
        if not isinstance(details, dict) or not details.get("hidden_states"):
            raise self.mismatch("returned no hidden states")
        if details.get("prompt_tokens") != len(tokens) or reply.get("prompt_token_ids", tokens) != tokens:
            raise self.mismatch("gave the states of other tokens than were sent")
        try:  # the first entry is the prefill's. A NaN arrives as null, and becomes a NaN again
            return torch.from_numpy(np.array(details["hidden_states"][0], dtype=np.float32, ndmin=2))
        except (ValueError, TypeError, KeyError):
            raise Unavailable("its hidden states are no table of numbers") from None
