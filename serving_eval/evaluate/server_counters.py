"""Asking a vLLM or SGLang server for completions and for its speculation counters."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from anyio.from_thread import BlockingPortal
from prometheus_client.parser import text_string_to_metric_families

from eagle3_mla.data.server_client import (
    VLLM_IMAGE_ROUTE,
    Client,
    RequestRejected,
    ServerUnavailable,
    vllm_image_body,
)
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.vision.image import data_url
from eagle3_mla.model.vision.processor import ImageProcessor

_DRAFTS = "vllm:spec_decode_num_drafts"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos"


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    sent_at: float  # on `time.perf_counter`'s clock
    arrivals: list[tuple[float, int]]  # when tokens arrived, and how many
    rounds_by_gain: tuple[int, ...]  # SGLang counts them for each request; vLLM does not
    prompt_tokens: int | None = None  # that the server made of a prompt with images

    @property
    def first_at(self) -> float:
        return self.arrivals[0][0]

    @property
    def last_at(self) -> float:
        return self.arrivals[-1][0]


class Server:
    """A client of one server.

    Prompts go as token ids, so that the server sees exactly what our decoder would. A request with images
    must have the ids that `unexpanded` gives.
    """

    def __init__(self, client: Client, portal: BlockingPortal) -> None:
        self.url = client.root_url
        self._client = client
        self._portal = portal
        with self._explain("/v1/models"):
            model = json.loads(self._get("/v1/models"))["data"][0]
            self.model: str = model["id"]
            self.engine = "SGLang" if model.get("owned_by") == "sglang" else "vLLM"
            self.context_limit: int | None = model.get("max_model_len")

    def require_concurrency(self, requests: int) -> None:
        """Refuse an SGLang that would queue some of these requests. With a head it runs 48 by default."""
        if self.engine != "SGLang":
            return
        with self._explain("/server_info"):
            info = self._portal.call(self._client.get_optional, f"{self.url}/server_info")
        most = info.get("max_running_requests") if isinstance(info, dict) else None
        if isinstance(most, int) and most < requests:
            raise UserError(
                f"The server at {self.url} runs at most {most} requests at once, so a batch of {requests} "
                f"would measure its queue. Start it with --max-running-requests {requests}, or lower "
                "--batch-size."
            )

    def unexpanded(self, request: Request, processor: ImageProcessor) -> Request:
        """Return the request with the ids that this engine expects beside its images."""
        convert = processor.collapsed if self.engine == "SGLang" else processor.for_vllm
        return replace(request, prompt=convert(request.prompt, request.images))

    def complete(
        self, batch: Sequence[Request], sampling: Sampling, stop_tokens: tuple[int, ...]
    ) -> list[Completion]:
        """Send the requests at once, so that the server decodes them as a batch."""
        replies = [self._portal.start_task_soon(self._complete, one, sampling, stop_tokens) for one in batch]
        return [reply.result() for reply in replies]

    def complete_under_load(
        self, batch: Sequence[Request], sampling: Sampling, stop_tokens: tuple[int, ...]
    ) -> list[list[Completion]]:
        """Answer a batch under a steady load.

        Each request has a connection, which goes on to send the batch's other requests until the whole batch
        is answered.
        Returns the completions of each connection; the first is that of its own request.
        """
        unanswered = set(range(len(batch)))

        async def connection(number: int) -> list[Completion]:
            try:
                done = [await self._complete(batch[number], sampling, stop_tokens)]
            finally:
                unanswered.remove(number)
            while unanswered:
                done.append(
                    await self._complete(batch[(number + len(done)) % len(batch)], sampling, stop_tokens)
                )
            return done

        replies = [self._portal.start_task_soon(connection, number) for number in range(len(batch))]
        return [reply.result() for reply in replies]

    def _route(
        self, request: Request, sampling: Sampling, stop_tokens: tuple[int, ...]
    ) -> tuple[str, dict[str, Any]]:
        """Return the path and the body of a request."""
        ids = list(request.prompt)
        settings = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": list(stop_tokens),
        }
        if self.engine == "SGLang":
            settings["max_new_tokens"] = request.max_new_tokens
            images = {"image_data": list(map(data_url, request.images))} if request.images else {}
            return "/generate", {"input_ids": ids, "sampling_params": settings, **images}
        settings["max_tokens"] = request.max_new_tokens
        if sampling.temperature:
            settings["seed"] = (sampling.seed * 1_000_003 + request.stream) % 2**63
        body = {"model": self.model, "return_token_ids": True}
        if not request.images:
            return "/v1/completions", {**body, "prompt": ids, **settings}
        return VLLM_IMAGE_ROUTE, body | vllm_image_body(ids, request.images, settings)

    async def _complete(
        self, request: Request, sampling: Sampling, stop_tokens: tuple[int, ...]
    ) -> Completion:
        path, body = self._route(request, sampling, stop_tokens)
        tokens: list[int] = []
        arrivals = []
        histogram = ()
        prompt_tokens = None
        sent_at = time.perf_counter()
        with self._explain(path):
            for arrived_at, event in await self._events(path, body):
                before = len(tokens)
                if self.engine == "SGLang":  # a server flag decides if it sends all ids or only the new
                    ids = event["output_ids"]
                    meta = event["meta_info"]
                    tokens = ids if len(ids) == meta["completion_tokens"] else tokens + ids
                    histogram = (
                        meta.get("spec_correct_drafts_histogram") or meta.get("spec_accept_histogram") or ()
                    )
                    prompt_tokens = meta.get("prompt_tokens")
                else:
                    prompt_tokens = len(event.get("prompt_token_ids") or ()) or prompt_tokens
                    tokens += [token for choice in event["choices"] for token in choice["token_ids"] or []]
                if len(tokens) > before:
                    arrivals.append((arrived_at, len(tokens) - before))
        if not tokens:
            raise UserError(f"The server at {self.url} answered with no token ids. It may be too old.")
        return Completion(tokens, sent_at, arrivals, tuple(histogram), prompt_tokens)

    def counted_rounds(self) -> tuple[int, ...]:
        """Return how many of vLLM's rounds since it started have gained 1 token, 2 tokens and so on.

        Its counters may lag behind its replies, so they are read until two readings agree.
        """
        previous = None
        for _ in range(20):
            with self._explain("/metrics"):
                reaching = _rounds_reaching(self._get("/metrics"))
            if len(reaching) == 1:
                raise UserError(
                    f"The server at {self.url} has no speculation counters. Start it with a draft head, and "
                    "without --disable-log-stats."
                )
            if reaching == previous:
                break
            previous = reaching
            time.sleep(0.02)
        return tuple(reaching[depth] - reaching[depth + 1] for depth in range(len(reaching)))

    def _get(self, path: str) -> str:
        return self._portal.call(self._client.get, self.url + path)

    async def _events(self, path: str, body: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
        """A streamed reply's server-sent events, each with the time at which it arrived."""
        events: list[tuple[float, dict[str, Any]]] = []
        is_whole = False
        async with self._client.stream(self.url + path, body | {"stream": True}) as arriving:
            async for sent in arriving:
                if sent.data == "[DONE]":
                    is_whole = True
                elif sent.data:
                    events.append((time.perf_counter(), sent.json()))
        for _, event in events:
            if event.get("error"):
                words = self._client.quoted(str(event["error"]))
                raise UserError(f"The server at {self.url} failed a request: {words}")
        if not is_whole:
            raise UserError(f"The server at {self.url} broke off a reply. Look at its log.")
        return events

    @contextmanager
    def _explain(self, path: str) -> Iterator[None]:
        try:
            yield
        except (ServerUnavailable, RequestRejected) as error:
            if isinstance(error, ServerUnavailable) and not error.connected:
                raise UserError(f"Cannot reach the server at {self.url}: {error}") from error
            raise UserError(f"A request to {self.url}{path} failed: {error}") from error
        except UserError as error:
            if path == VLLM_IMAGE_ROUTE and re.search("answered HTTP 40[34]", str(error)):
                raise UserError(
                    f"The server at {self.url} refuses token ids with images. Start vLLM with "
                    f"--enable-scale-out. If it has that flag: {error}"
                ) from error
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{self.url}{path} does not answer as vLLM or SGLang would ({error!r})."
            ) from error


def _rounds_reaching(metrics: str) -> Counter[int]:
    """Return how many rounds have accepted at least each number of drafts, summed over vLLM's engines."""
    reaching = Counter({0: 0})
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            name = sample.name.removesuffix("_total")
            if name == _DRAFTS:
                reaching[0] += round(sample.value)
            elif name == _ACCEPTED:
                reaching[int(sample.labels["position"]) + 1] += round(sample.value)
    return reaching


@contextmanager
def connect(address: str, connections: int) -> Iterator[Server]:
    """Connect to a server.

    A failed request is not sent again, since that would spoil the times and the counts.
    """
    client = Client(address, connections, retries=0)
    with client.portal() as portal:
        yield Server(client, portal)
