"""What capture from vLLM and from SGLang share: requests in flight, and states turned into features."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property

import anyio
import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import Advance, Captured, Job
from eagle3_mla.data.capture.backends.server_commands import needed_states, server_advice
from eagle3_mla.data.server_client import Client, Rejected, Unavailable, server_urls
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.target.loading import final_norm


class ServerBackend(ABC):
    tokens_per_call = 1 << 20  # requests stay in flight while the shards among these tokens are written

    def __init__(self, job: Job) -> None:
        self.job, self.settings, self.config = job, job.recipe.capture, job.target.config
        self.url, _ = server_urls(self.settings.urls[0])
        self.state_ids = needed_states(self.config, job.settings.aux_layers)
        self.first_request_passed = False

    @cached_property
    def norm(self) -> RMSNorm:
        return final_norm(self.job.target, torch.device("cpu"), torch.float32)

    @abstractmethod
    async def states(self, client: Client, tokens: list[int]) -> Tensor:
        """The residual stream at each of `state_ids`: [tokens, states, hidden]."""

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        for sample, states in zip(samples, self._in_order(samples), strict=True):
            advance(len(sample.tokens))
            final = self.norm(states[:, -1])
            by_id = dict(zip(self.state_ids, [*states[:, :-1].unbind(1), final], strict=True))
            aux = torch.cat([by_id[layer] for layer in self.job.settings.aux_layers], -1)
            yield self.job.features(sample, aux, final)

    def advice(self) -> str:
        return server_advice(self.job.recipe, self.job.target, self.job.settings.aux_layers)

    def mismatch(self, problem: str) -> UserError:
        return UserError(f"The server at {self.url} {problem}. {self.advice()}")

    def check_shape(self, states: Tensor, tokens: int, layers: int) -> Tensor:
        hidden = self.config.hidden_size
        if len(states) != tokens:
            raise self.mismatch(
                f"gave states for {len(states)} of {tokens} tokens, as happens with a prefix cache"
            )
        if states.shape[1:].numel() != layers * hidden:
            given = states.shape[1:].numel() / hidden
            raise self.mismatch(f"gave {given:g} layers of width {hidden}, and {layers} are needed")
        return states.view(tokens, layers, hidden)

    def _in_order(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Each sample's states, while the requests for later samples are in flight."""
        client, slots = Client.from_settings(self.settings), anyio.Semaphore(self.settings.concurrency)
        pending: deque[Future[Tensor]] = deque()

        async def ask(sample: Sample) -> Tensor:
            async with slots:
                return await self.states(client, sample.tokens.tolist())

        with self._failures_as_advice(), client.portal() as portal:
            for sample in samples:
                pending.append(portal.start_task_soon(ask, sample))
                # The first request goes alone, so that a server set up wrongly is asked only once.
                if not self.first_request_passed or len(pending) > 2 * self.settings.concurrency:
                    yield pending.popleft().result()
                    self.first_request_passed = True
            while pending:
                yield pending.popleft().result()

    @contextmanager
    def _failures_as_advice(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            raise self.mismatch(f"refused a sample: {error}") from error
        except Unavailable as error:
            tries = self.settings.retries + 1
            raise self.mismatch(f"failed {tries} time(s): {error}. Finished shards are kept") from error
