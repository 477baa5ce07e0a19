"""What capture from vLLM and from SGLang share: the checks of a server, and states turned into features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback
from eagle3_mla.data.capture.backends.server_commands import needed_states, server_advice
from eagle3_mla.data.server_client import Client, distinct_roots, warn_of_missing_key
from eagle3_mla.data.server_pool import NoServer, Prompt, ServerMismatch, ServerPool
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.target.loading import final_norm
from eagle3_mla.model.vision.image import image_positions
from eagle3_mla.recipe.capture import CaptureSettings

_DEFAULT_BYTES_IN_FLIGHT = 8e9
# The relative error allowed between two servers' states. In SmolLM2, bfloat16 rounding gives 0.014, and a
# neighbouring layer at least 0.21.
_MAX_DIFFERENCE = 0.1
# Bytes for each number of the states: while its sample is in flight, and on top for the one sample that is
# being turned into features. vLLM's are bfloat16. SGLang's are JSON text, and then a Python float each.
_BYTES_PER_NUMBER = {"vllm": (2, 8), "sglang": (16, 50)}


@dataclass(frozen=True)
class InFlightLimit:
    """The bound on the states that one rank has asked for and not yet used."""

    settings: CaptureSettings
    hidden_size: int
    aux_count: int

    @property
    def tokens(self) -> int:
        per_token = self._numbers * _BYTES_PER_NUMBER[self.settings.backend][0]
        return self.settings.tokens_in_flight or max(int(_DEFAULT_BYTES_IN_FLIGHT / per_token), 1)

    def host_bytes(self, longest: int) -> int:
        """Return the most host memory that they take, if no sample is longer than `longest`."""
        requests = 2 * self.settings.concurrency * len(distinct_roots(self.settings.urls))
        tokens = max(min(self.tokens, requests * longest), longest)
        in_flight, in_use = _BYTES_PER_NUMBER[self.settings.backend]
        return self._numbers * (tokens * in_flight + longest * in_use)

    @property
    def _numbers(self) -> int:
        """The numbers that a server sends for each token.

        A token has its aux states and its last. SGLang may add one that is not wanted.
        """
        return self.hidden_size * (self.aux_count + 1 + (self.settings.backend == "sglang"))


@dataclass
class _ServerGroup:
    """Servers that gave the same states for the probe."""

    states: Tensor
    urls: list[str] = field(default_factory=list)


class ServerBackend(ABC):
    tokens_per_call = 1 << 20  # requests stay in flight while the shards among these tokens are written

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = job.recipe.capture
        self.config = job.target.config
        self.state_ids = needed_states(job.target, job.settings.aux_layers, job.has_images)
        self.tower = job.new_tower()
        aux_count = len(job.settings.aux_layers) + (0 in self.state_ids)
        in_flight = InFlightLimit(self.settings, self.config.hidden_size, aux_count)
        self.pool = ServerPool(self.settings, self, in_flight.tokens)
        self.url = ", ".join(self.pool.urls)
        self._accepted: _ServerGroup | None = None
        warn_of_missing_key(self.settings)

    @cached_property
    def norm(self) -> RMSNorm:
        return final_norm(self.job.target, torch.device("cpu"), torch.float32)

    @cached_property
    def _embedding(self) -> Tensor:
        return self.job.target.shared_tensors().embedding

    @abstractmethod
    async def ask(self, client: Client, prompt: Prompt, is_first: bool) -> Tensor:
        """Return the residual stream at each of `state_ids`: [tokens, states, hidden]."""

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        try:
            with closing(
                self.pool.results([Prompt(sample.tokens, sample.images) for sample in samples])
            ) as results:
                for sample, states in zip(samples, results, strict=True):
                    advance(len(sample.tokens))
                    final = self.norm(states[:, -1])
                    by_id = dict(zip(self.state_ids, [*states[:, :-1].unbind(1), final], strict=True))
                    aux = torch.cat([by_id[layer] for layer in self.job.settings.aux_layers], -1)
                    yield self.job.features(sample, aux, final, self._image_vectors(sample, by_id.get(0)))
        except NoServer as error:
            opening = "No server of capture.url gives states.\n" if len(self.pool.urls) > 1 else ""
            raise UserError(f"{opening}{error} Finished shards are kept. {self.advice()}") from None

    def _image_vectors(self, sample: Sample, inputs: Tensor | None) -> Tensor | None:
        """Return a sample's vectors: from the `inputs` of the server's first layer, or from our tower."""
        if not (sample.images and (count := image_positions(sample.tokens))):
            return None
        if inputs is None:
            assert self.tower
            return self.tower.vectors(sample.images, stop=count)
        # vLLM does not copy this state, so a layer that worked in place would spoil it unnoticed.
        tokens = torch.from_numpy(sample.tokens)
        is_text = tokens >= 0
        embedded = self._embedding[tokens[is_text]]
        if is_text.any() and _difference(inputs[is_text], embedded) > _MAX_DIFFERENCE:
            raise UserError(
                f"The state 0 from the server at {self.url} is not the target's embedding at text positions, "
                "so it cannot be trusted for the images' vectors. Use another version of vLLM."
            )
        return inputs[~is_text]

    def advice(self) -> str:
        job = self.job
        return server_advice(job.recipe, job.target, job.settings.aux_layers, job.has_images)

    def check_shape(self, states: Tensor, tokens: int, layers: int) -> Tensor:
        hidden = self.config.hidden_size
        if len(states) != tokens:
            raise ServerMismatch(
                f"gave states for {len(states)} of {tokens} tokens, as happens with a prefix cache"
            )
        if states.shape[1:].numel() != layers * hidden:
            given = states.shape[1:].numel() / hidden
            raise ServerMismatch(f"gave {given:g} layers of width {hidden}, and {layers} are needed")
        return states.view(tokens, layers, hidden)

    def vote(self, probes: Mapping[str, Tensor]) -> dict[str, str]:
        """Rule out the servers whose states differ from those of the majority, and stop if there is none.

        Other layers or other weights give states of the right shape, and a server need not say what it runs.
        A server that comes later must agree with those that are in use.
        """
        groups = [self._accepted] if self._accepted else []
        for url, states in probes.items():
            group = next((p for p in groups if _difference(states, p.states) <= _MAX_DIFFERENCE), None)
            if group is None:
                group = _ServerGroup(states)
                groups.append(group)
            group.urls = list(dict.fromkeys([*group.urls, url]))
        majority = self._accepted or max(groups, key=lambda group: len(group.urls))
        outliers = {
            url: _difference(probes[url], majority.states)
            for p in groups
            if p is not majority
            for url in p.urls
        }
        if len({*outliers} - {*majority.urls}) >= len(majority.urls):
            stored = (
                f" The shards so far came from {majority.urls[0]}: if it is wrong, use a new capture.dir."
            )
            raise UserError(
                f"The servers at {' and '.join(group.urls[0] for group in groups)} give different states "
                f"for the same tokens (by {max(outliers.values()):.0%}), so one has other layer ids or other "
                f"weights. Restart it, or take it out of capture.url.{stored if self._accepted else ''} "
                f"{self.advice()}"
            )
        self._accepted = majority
        return {
            url: f"gives states that differ by {difference:.0%} from those that were accepted, so it has "
            "other layer ids or other weights"
            for url, difference in outliers.items()
        }


def _difference(states: Tensor, expected: Tensor) -> float:
    """Return the relative error of the worst layer, at its median token: rounding can reroute a few."""
    states, expected = (each.double().nan_to_num(0, 0, 0) for each in (states, expected))
    errors = (states - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return float(errors.median(0).values.max())
