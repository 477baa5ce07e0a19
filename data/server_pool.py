"""Requests spread over several servers, with their results in order and a bound on what is held."""

import statistics
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

import anyio
import numpy as np
from anyio.abc import TaskGroup
from torch import Tensor

from eagle3_mla.console import warn_here
from eagle3_mla.data.server_client import (
    MAX_BACKOFF_SECONDS,
    Client,
    RequestRejected,
    ServerUnavailable,
    back_off,
    distinct_roots,
    open_portal,
)
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.vision.image import Image
from eagle3_mla.recipe.server import ServerSettings

PROBE_TOKENS = 64
START_SECONDS = 10.0  # after the first answer to a probe, the other servers have this long to join the vote
IDLE_SECONDS = 30.0  # a server that was silent for this long may have been restarted
MIN_OVERDUE_SECONDS = 1.0  # no request is overdue sooner
_SLOW_FACTOR = 4  # a request is overdue after this many times what the other servers would take
_HISTORY = 16  # answers by which a server's speed is judged
TICK_SECONDS = 0.05


class ServerMismatch(Exception):
    """A server answers, but not as it must. The text continues "The server at URL ..."."""


class NoServer(Exception):
    """Every server has failed. The text says why, for each."""


@dataclass(frozen=True)
class Prompt:
    tokens: np.ndarray
    images: Sequence[Image] = ()  # whose vectors the negative tokens stand for


class Service(Protocol):
    async def ask(self, client: Client, prompt: Prompt, is_first: bool) -> Tensor:
        """Return one server's result. `is_first` is true until that server has shown that it works."""

    def vote(self, probes: Mapping[str, Tensor]) -> Mapping[str, str]:
        """Return the problem of each server whose result for the probe rules it out, by URL."""


class _State(Enum):
    COOLING_DOWN = auto()
    PROBING = auto()
    PROBED = auto()  # it waits for the vote
    ON_TRIAL = auto()  # it gets one request, so that a server set up wrongly is asked only once
    SERVING = auto()


@dataclass(eq=False)
class _Server:
    url: str
    state: _State = _State.COOLING_DOWN
    cooldown_until: float = 0.0
    cooldowns: int = 0  # the requests that were sent between two cooldowns count as one failure
    failures: int = 0  # in a row
    delays: int = 0  # how often it was too slow lately
    answers: int = 0  # since its last cooldown
    problem: str = ""
    is_misconfigured: bool = False  # its last problem was one of its setup
    is_fallback: bool = False  # it is tried before its cooldown ends, if no other server works
    last_asked: float = 0.0
    last_answered: float = 0.0
    history: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_HISTORY))

    @property
    def is_healthy(self) -> bool:
        return self.state in (_State.ON_TRIAL, _State.SERVING)

    def expected_seconds(self, load: int) -> float:
        """Return how long an answer should take while the server has `load` tokens in flight."""
        return statistics.median(seconds * max(1, load / tokens) for seconds, tokens in self.history)

    def record_answer(self, started: float, load: int) -> None:
        self.last_answered = time.monotonic()
        self.history.append((self.last_answered - started, load))

    def cool_down(self, seconds: float) -> None:
        self.state = _State.COOLING_DOWN
        self.cooldown_until = time.monotonic() + seconds
        self.cooldowns += 1
        self.answers = 0


@dataclass(eq=False)
class _Attempt:
    server: _Server
    load: int  # the server's tokens in flight, with these
    started: float = field(default_factory=time.monotonic)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


@dataclass(eq=False)
class _Request:
    prompt: Prompt
    attempt: _Attempt | None = None
    result: Tensor | None = None
    moves: int = 0  # how often it was overdue


class ServerPool:
    """The servers of `settings.url`. What is known of their health lasts from one call to the next."""

    def __init__(self, settings: ServerSettings, service: Service, max_tokens: int) -> None:
        self.settings = settings
        self.service = service
        self.max_tokens = max_tokens
        self.urls = distinct_roots(settings.urls)
        first = Launch.from_environment().rank % len(self.urls)  # each rank begins at another server
        self.servers = [_Server(url) for url in self.urls[first:] + self.urls[:first]]
        self.probe: Prompt | None = None
        self.has_voted = False

    def results(self, prompts: Sequence[Prompt]) -> Generator[Tensor, None, None]:
        """Yield each prompt's result while later ones are in flight. Raise `NoServer` if all servers fail.

        A prompt counts towards `max_tokens` from its first request until its result is yielded.
        """
        if not prompts:
            return
        self.probe = self.probe or replace(prompts[0], tokens=prompts[0].tokens[:PROBE_TOKENS])
        clients = {url: Client.from_settings(self.settings, url, retries=0) for url in self.urls}
        with open_portal(*clients.values()) as portal:
            dispatcher = portal.call(_Dispatcher, self, clients, prompts)
            portal.start_task_soon(dispatcher.run)
            for _ in prompts:
                yield portal.call(dispatcher.take)

    def has_given_up(self) -> bool:
        return all(
            server.is_misconfigured or (server.failures > self.settings.retries and not server.is_fallback)
            for server in self.servers
        )

    def record_success(self, server: _Server) -> None:
        server.failures = 0
        server.is_misconfigured = False
        server.answers += 1
        if server.answers >= _HISTORY:
            server.delays = 0
        for other in self.servers:  # one that failed before this answer may be back by the time it is needed
            other.is_fallback = not (other is server or other.is_healthy or other.is_misconfigured)

    def record_failure(self, server: _Server, failure: ServerUnavailable) -> None:
        server.cool_down(back_off(server.failures, failure.retry_after))
        server.failures += 1
        server.is_fallback = False
        server.is_misconfigured = False
        server.problem = f"failed {server.failures} time(s): {failure}"
        if server.failures == 1:
            self._report(server)

    def exclude(self, server: _Server, problem: str) -> None:
        server.cool_down(MAX_BACKOFF_SECONDS)
        server.is_fallback = False
        server.problem = problem
        if not server.is_misconfigured:
            server.is_misconfigured = True
            self._report(server)

    def record_slow(self, server: _Server) -> None:
        server.cool_down(back_off(server.delays))
        server.delays += 1
        server.is_fallback = True
        server.problem = "is much slower than the others"
        if server.delays == 1:
            self._report(server)

    def _report(self, server: _Server) -> None:
        if len(self.servers) > 1 and not self.has_given_up():
            warn_here(f"The server at {server.url} {server.problem}. It is skipped, and tried again later.")


class _Dispatcher:
    """One call of `ServerPool.results`. All of it runs in the event loop, so it needs no lock."""

    def __init__(self, pool: ServerPool, clients: Mapping[str, Client], prompts: Sequence[Prompt]) -> None:
        self._pool = pool
        self._clients = clients
        self._backlog = deque(prompts)
        self._queue: deque[_Request] = deque()
        self._probes: dict[str, Tensor] = {}
        self._vote_by: float | None = None
        self._error: Exception | None = None
        self._changed = anyio.Event()
        for server in pool.servers:
            if not server.is_healthy:  # the call before may have ended in its probe
                server.state = _State.COOLING_DOWN

    async def take(self) -> Tensor:
        """Return the next result. Those that are finished come before any error."""
        while not self._queue or (result := self._queue[0].result) is None:
            if self._error:
                raise self._error
            await self._changed.wait()
        self._queue.popleft().result = None
        self._notify()
        return result

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                while True:
                    self._step(tasks)
                    with anyio.move_on_after(TICK_SECONDS):
                        await self._changed.wait()
        except ExceptionGroup as group:
            self._error = group.exceptions[0]
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    def _step(self, tasks: TaskGroup) -> None:
        self._fill_queue()
        if all(request.result is not None for request in self._queue):
            return
        if self._pool.has_given_up():
            if any(request.attempt for request in self._queue):
                return  # an answer may still come
            raise NoServer("\n".join(f"The server at {s.url} {s.problem}." for s in self._pool.servers))
        self._move_overdue()
        self._start_probes(tasks)
        self._vote()
        self._send(tasks)

    def _fill_queue(self) -> None:
        pool = self._pool
        max_requests = 2 * pool.settings.concurrency * len(pool.servers)
        held = sum(len(request.prompt.tokens) for request in self._queue)
        while self._backlog and len(self._queue) < max_requests:
            held += len(self._backlog[0].tokens)
            if self._queue and held > pool.max_tokens:
                break
            self._queue.append(_Request(self._backlog.popleft()))

    def _sent_to(self, server: _Server) -> list[_Request]:
        return [request for request in self._queue if request.attempt and request.attempt.server is server]

    def _cancel_requests(self, server: _Server) -> None:
        for request in self._sent_to(server):
            assert request.attempt
            request.attempt.scope.cancel()
            request.attempt = None

    def _move_overdue(self) -> None:
        """Cancel the requests of a server that is far behind the others. Each move doubles the patience."""
        for request in self._queue:
            if not (attempt := request.attempt):
                continue
            waited = (time.monotonic() - attempt.started) / 2**request.moves
            others = [s for s in self._pool.servers if s.is_healthy and s is not attempt.server]
            if waited < MIN_OVERDUE_SECONDS or not others:
                continue
            if waited > _SLOW_FACTOR * statistics.median(
                other.expected_seconds(attempt.load) for other in others
            ):
                request.moves += 1
                self._cancel_requests(attempt.server)
                if attempt.server.is_healthy:
                    self._pool.record_slow(attempt.server)

    def _start_probes(self, tasks: TaskGroup) -> None:
        """Begin to check the servers whose cooldown is over, and those that were idle for long."""
        servers = self._pool.servers
        now = time.monotonic()
        none_healthy = not any(server.is_healthy for server in servers)
        for server in servers:
            if server.state == _State.COOLING_DOWN:
                is_due = now >= server.cooldown_until or (server.is_fallback and none_healthy)
            else:
                is_due = (
                    server.is_healthy
                    and now - server.last_answered > IDLE_SECONDS
                    and not self._sent_to(server)
                )
            if is_due and len(servers) == 1:
                server.state = _State.ON_TRIAL
            elif is_due:
                server.state = _State.PROBING
                tasks.start_soon(self._probe, server)

    async def _probe(self, server: _Server) -> None:
        pool = self._pool
        assert pool.probe
        started = time.monotonic()
        result = await self._ask(server, pool.probe, server.cooldowns, is_first=True)
        if result is not None:
            server.record_answer(started, len(pool.probe.tokens))
            server.state = _State.PROBED
            self._probes[server.url] = result
            if not pool.has_voted and self._vote_by is None:
                self._vote_by = time.monotonic() + START_SECONDS
                for other in pool.servers:  # they may all have come up since they failed
                    if not other.is_misconfigured:
                        other.cooldown_until = 0.0
        self._notify()

    def _vote(self) -> None:
        pool = self._pool
        probed = [server for server in pool.servers if server.state == _State.PROBED]
        if not probed:
            return
        is_complete = not any(server.state == _State.PROBING for server in pool.servers)
        if not (pool.has_voted or is_complete or time.monotonic() > (self._vote_by or 0)):
            return
        problems = pool.service.vote({server.url: self._probes.pop(server.url) for server in probed})
        pool.has_voted = True
        for server in probed:
            if server.url in problems:
                pool.exclude(server, problems[server.url])
            else:
                server.state = _State.ON_TRIAL

    def _send(self, tasks: TaskGroup) -> None:
        """Give each waiting request, earliest first, to the server with the fewest tokens in flight."""
        sent = {server: self._sent_to(server) for server in self._pool.servers if server.is_healthy}

        def load(server: _Server) -> int:
            return sum(len(request.prompt.tokens) for request in sent[server])

        def has_capacity(server: _Server) -> bool:
            limit = self._pool.settings.concurrency if server.state == _State.SERVING else 1
            return len(sent[server]) < limit

        for request in self._queue:
            if request.attempt or request.result is not None:
                continue
            if not (free := list(filter(has_capacity, sent))):
                return
            server = min(free, key=lambda server: (load(server), server.last_asked))
            sent[server].append(request)
            request.attempt = _Attempt(server, load(server))
            server.last_asked = request.attempt.started
            tasks.start_soon(self._fetch, request, request.attempt, server.cooldowns)

    async def _fetch(self, request: _Request, attempt: _Attempt, cooldowns: int) -> None:
        server = attempt.server
        result = None
        with attempt.scope:
            result = await self._ask(server, request.prompt, cooldowns, server.state != _State.SERVING)
        if request.attempt is attempt:  # it was not cancelled
            request.attempt = None
            request.result = result
            if result is not None:
                server.record_answer(attempt.started, attempt.load)
                if server.cooldowns == cooldowns and server.is_healthy:
                    server.state = _State.SERVING
                self._pool.record_success(server)
        self._notify()

    async def _ask(self, server: _Server, prompt: Prompt, cooldowns: int, is_first: bool) -> Tensor | None:
        """Return the server's result, or record why there is none."""
        try:
            return await self._pool.service.ask(self._clients[server.url], prompt, is_first)
        except ServerUnavailable as failure:
            if server.cooldowns == cooldowns:
                self._pool.record_failure(server, failure)
            return None
        except ServerMismatch as error:
            problem = str(error)
        except RequestRejected as error:
            problem = f"refused a sample: {error}"
        except UserError as error:
            problem = f"cannot be used: {str(error).removesuffix('.')}"
        self._cancel_requests(server)
        self._pool.exclude(server, problem)
        return None
