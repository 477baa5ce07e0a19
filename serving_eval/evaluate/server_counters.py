"""Asking a vLLM or SGLang server for completions and for its speculation counters."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.server_key import KEY_VARIABLE, key_header, quoted, read_key

_TIMEOUT = httpx.Timeout(600, connect=10)
_DRAFTS = re.compile(r"^vllm:spec_decode_num_drafts(?:_total)?(?:\{.*\})? (\S+)", re.MULTILINE)
_ACCEPTED = re.compile(
    r'^vllm:spec_decode_num_accepted_tokens_per_pos(?:_total)?\{.*\bposition="(\d+)".*\} (\S+)', re.MULTILINE
)


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    first_at: float  # on `time.perf_counter`'s clock
    last_at: float
    rounds_by_gain: tuple[int, ...]  # SGLang counts them for each request; vLLM does not


class Server:
    """Prompts go as token ids, so that the server sees exactly what our decoder would."""

    def __init__(self, url: str, client: httpx.Client) -> None:
        self.url, self._client = url.rstrip("/").removesuffix("/v1"), client
        with self._explain("/v1/models"):
            model = self._get("/v1/models").json()["data"][0]
            self.model: str = model["id"]
            self.engine = "SGLang" if model.get("owned_by") == "sglang" else "vLLM"
            self.context_limit: int | None = model.get("max_model_len")

    def complete(self, request: Request, sampling: Sampling, stop_tokens: tuple[int, ...]) -> Completion:
        settings = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": list(stop_tokens),
        }
        if self.engine == "SGLang":
            path, parameters = "/generate", {**settings, "max_new_tokens": request.max_new_tokens}
            body: dict[str, Any] = {"input_ids": list(request.prompt), "sampling_params": parameters}
        else:
            path, body = "/v1/completions", {**settings, "model": self.model, "prompt": list(request.prompt)}
            body |= {"max_tokens": request.max_new_tokens, "return_token_ids": True}
            if sampling.temperature:
                body["seed"] = (sampling.seed * 1_000_003 + request.stream) % 2**63

        tokens: list[int] = []
        times, histogram = [], ()
        with self._explain(path):
            for event in self._events(path, body | {"stream": True}):
                before = len(tokens)
                if self.engine == "SGLang":  # it sends all the ids so far or only the new, as it was started
                    ids, meta = event["output_ids"], event["meta_info"]
                    tokens = ids if len(ids) == meta["completion_tokens"] else tokens + ids
                    histogram = (
                        meta.get("spec_correct_drafts_histogram") or meta.get("spec_accept_histogram") or ()
                    )
                else:
                    tokens += [token for choice in event["choices"] for token in choice["token_ids"] or []]
                if len(tokens) > before:
                    times.append(time.perf_counter())
        if not tokens:
            raise UserError(f"The server at {self.url} answered with no token ids. It may be too old.")
        return Completion(tokens, times[0], times[-1], tuple(histogram))

    def counted_rounds(self) -> tuple[int, ...]:
        """vLLM's rounds by gain since it started. They may lag, so they are read until they rest."""
        previous = None
        for _ in range(20):
            with self._explain("/metrics"):
                text = self._get("/metrics").text
                reaching = Counter({0: sum(round(float(count)) for count in _DRAFTS.findall(text))})
                for position, count in _ACCEPTED.findall(text):
                    reaching[int(position) + 1] += round(float(count))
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

    def _get(self, path: str) -> httpx.Response:
        return self._checked(self._client.get(self.url + path), path)

    def _events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._client.stream("POST", self.url + path, json=body) as response:
            for line in self._checked(response, path).iter_lines():
                data = line.removeprefix("data:").strip()
                if data == "[DONE]":
                    return
                if line.startswith("data:"):
                    event = json.loads(data)
                    if event.get("error"):
                        words = quoted(str(event["error"]), read_key())
                        raise UserError(f"The server at {self.url} failed a request: {words}")
                    yield event
        raise UserError(f"The server at {self.url} broke off a reply. Look at its log.")

    def _checked(self, response: httpx.Response, path: str) -> httpx.Response:
        if not response.is_success:
            hint = f" Put its key in {KEY_VARIABLE}." if response.status_code in (401, 403) else ""
            words = quoted(response.read().decode(errors="replace"), read_key())
            raise UserError(
                f"The server at {self.url} answered {path} with {response.status_code}: {words}{hint}"
            )
        return response

    @contextmanager
    def _explain(self, path: str) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach the server at {self.url}: {error}") from error
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{self.url}{path} does not answer as vLLM or SGLang would ({error!r})."
            ) from error


def new_client(connections: int) -> httpx.Client:
    return httpx.Client(
        headers=key_header(read_key()), timeout=_TIMEOUT, limits=httpx.Limits(max_connections=connections + 1)
    )
