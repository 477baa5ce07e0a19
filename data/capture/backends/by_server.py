"""What capture from vLLM and from SGLang share: requests in flight, and states turned into features."""

import asyncio
import shlex
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import Advance, Captured, Job
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.server_client import Client, Unavailable
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.target.loading import final_norm
from eagle3_mla.recipe.server import ServerSettings


class ServerBackend(ABC):
    tokens_per_call = 1 << 20  # requests stay in flight while the shards among these tokens are written

    def __init__(self, job: Job) -> None:
        self.job, self.settings, self.config = job, job.recipe.capture, job.checkpoint.config
        self.url = (self.settings.url or "").rstrip("/").removesuffix("/v1")
        # Stream N, after the last layer, has not had the final norm yet.
        self.streams = sorted({*job.settings.aux_layers, self.config.layers})
        self.checked = False

    @cached_property
    def norm(self) -> RMSNorm:
        return final_norm(self.job.checkpoint, torch.device("cpu"), torch.float32)

    @abstractmethod
    def command(self) -> list[str]:
        """What starts a server that gives the right states."""

    @abstractmethod
    async def states(self, client: Client, tokens: list[int]) -> Tensor:
        """[tokens, `streams`, hidden]."""

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        for sample, states in zip(samples, self._in_order(samples), strict=True):
            advance(len(sample.tokens))
            final = self.norm(states[:, -1])
            by_id = dict(zip(self.streams, [*states[:, :-1].unbind(1), final], strict=True))
            aux = torch.cat([by_id[layer] for layer in self.job.settings.aux_layers], -1)
            yield self.job.features(sample, aux, final)

    def advice(self) -> str:
        return f"Start the server like this, with your usual flags added:\n{shlex.join(self.command())}"

    def mismatch(self, problem: str) -> UserError:
        return UserError(f"The server at {self.url} {problem}. {self.advice()}")

    def check_shape(self, states: Tensor, tokens: int, layers: int) -> Tensor:
        hidden = self.config.hidden_size
        if len(states) != tokens:
            raise self.mismatch(
                f"gave states for {len(states)} of {tokens} tokens, as a prefix cache makes it"
            )
        if states.shape[1:].numel() != layers * hidden:
            given = states.shape[1:].numel() / hidden
            raise self.mismatch(f"gave {given:g} layers of width {hidden}, and {layers} are needed")
        return states.view(tokens, layers, hidden)

    def _in_order(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        slots = asyncio.Semaphore(self.settings.concurrency)
        pending: deque[Future[Tensor]] = deque()

        async def ask(sample: Sample) -> Tensor:
            async with slots:
                return await self.states(client, sample.tokens.tolist())

        with self._explained(), _connection(self.settings) as (client, loop):
            for sample in samples:
                pending.append(asyncio.run_coroutine_threadsafe(ask(sample), loop))
                # The first request goes alone, so that a server set up wrongly is asked only once.
                if not self.checked or len(pending) > 2 * self.settings.concurrency:
                    yield pending.popleft().result()
                    self.checked = True
            while pending:
                yield pending.popleft().result()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            raise self.mismatch(f"refused a sample: {error.detail}") from error
        except Unavailable as error:
            tries = self.settings.retries + 1
            raise self.mismatch(f"failed {tries} time(s): {error}. Finished shards are kept") from error


@contextmanager
def _connection(settings: ServerSettings) -> Iterator[tuple[Client, asyncio.AbstractEventLoop]]:
    """The loop has a thread of its own, so that requests go on while this one writes a shard."""
    client, loop = Client(settings), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def hang_up() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await client.http.aclose()

    try:
        yield client, loop
    finally:
        asyncio.run_coroutine_threadsafe(hang_up(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
