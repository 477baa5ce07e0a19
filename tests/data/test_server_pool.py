"""The pool's order, bounds and handling of faults, with a service that opens no connection."""

import random
import time
from collections import Counter

import anyio
import numpy as np
import pytest
import torch

from eagle3_mla.data import server_client, server_pool
from eagle3_mla.data.server_client import RequestRejected, ServerUnavailable
from eagle3_mla.data.server_pool import NoServer, Prompt, ServerPool
from eagle3_mla.recipe.capture import CaptureSettings

PROBE = -1


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(server_client, "FIRST_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr(server_pool, "TICK_SECONDS", 0.002)


class Servers:
    """`behave(server, prompt)` gives the seconds that an answer takes, or an exception."""

    def __init__(self, count, behave=lambda server, prompt: 0.001, max_tokens=1000, **settings):
        self.behave, self.asked, self.answered = behave, [], []
        urls = [f"http://127.0.0.1:{server + 1}" for server in range(count)]
        given = CaptureSettings(backend="vllm", url=urls, **{"concurrency": 2, "retries": 2, **settings})
        self.pool = ServerPool(given, self, max_tokens)
        self.pool.probe = Prompt(np.array([PROBE]))

    async def ask(self, client, prompt, is_first):
        tokens = prompt.tokens.tolist()
        server = int(client.root_url[-1]) - 1
        self.asked.append((server, tokens[0]))
        outcome = self.behave(server, tokens[0])
        if isinstance(outcome, Exception):
            raise outcome
        await anyio.sleep(outcome)
        self.answered.append((server, tokens[0]))
        return torch.tensor(tokens)

    def vote(self, probes):
        return {}

    def results(self, lengths):
        return self.pool.results([Prompt(np.full(length, place)) for place, length in enumerate(lengths)])

    def run(self, count):
        assert [int(result[0]) for result in self.results([5] * count)] == list(range(count))
        return Counter(server for server, prompt in self.answered if prompt != PROBE)


@pytest.mark.parametrize("seed", range(8))
def test_results_are_in_order_and_what_is_held_is_bounded_whatever_fails(seed):
    rng = random.Random(seed)
    lengths = [rng.choice((1, 5, 30, 30, 150)) for _ in range(40)]

    def behave(server, prompt):
        return ServerUnavailable("down") if rng.random() < 0.2 else rng.random() * 0.004

    servers = Servers(1 + seed % 3, behave, max_tokens=100, retries=20)
    most = 0
    for place, result in enumerate(servers.results(lengths)):
        assert result.tolist() == [place] * lengths[place]
        time.sleep(0.002)  # finished results pile up behind a slow reader
        held = [lengths[prompt] for prompt in {prompt for _, prompt in servers.asked[:]} if prompt > place]
        assert sum(held) <= 100 or len(held) == 1
        most = max(most, len(held))
    assert place == 39 and most > 1


def test_a_stalled_servers_samples_go_to_the_others_long_before_the_time_out(monkeypatch, capsys):
    monkeypatch.setattr(server_pool, "MIN_OVERDUE_SECONDS", 0.02)
    servers = Servers(2, lambda server, prompt: 30 if server == 0 and prompt != PROBE else 0.001)
    assert servers.run(20) == {1: 20}
    assert (0, 0) in servers.asked
    assert "127.0.0.1:1 is much slower" in capsys.readouterr().err


def test_a_server_that_never_answers_its_probe_holds_up_nobody(monkeypatch):
    monkeypatch.setattr(server_pool, "START_SECONDS", 0.02)
    servers = Servers(2, lambda server, prompt: 30 if server == 0 else 0.001)
    assert servers.run(5) == {1: 5}


def test_samples_that_are_slow_on_every_server_still_finish(monkeypatch):
    monkeypatch.setattr(server_pool, "MIN_OVERDUE_SECONDS", 0.01)
    assert Servers(2, lambda server, prompt: 0.1 if prompt == 3 else 0.001).run(8).total() == 8


def test_a_server_that_comes_back_is_probed_again_and_takes_over():
    """It has long used up its retries when the other one dies."""

    def behave(server, prompt):
        has_switched = (0, 29) in servers.answered
        return 0.005 if server == has_switched else ServerUnavailable("down")

    servers = Servers(2, behave, retries=0, concurrency=1)
    assert servers.run(40) == {0: 30, 1: 10}
    assert next(prompt for server, prompt in servers.answered if server == 1) == PROBE


def test_an_idle_server_is_probed_again_since_it_may_have_been_restarted(monkeypatch):
    servers = Servers(2)
    servers.run(4)
    servers.run(4)
    assert servers.asked.count((0, PROBE)) == 1
    for server in servers.pool.servers:
        server.last_answered -= 2 * server_pool.IDLE_SECONDS
    servers.run(20)
    assert servers.asked.count((0, PROBE)) == 2


def test_a_sample_that_one_server_refuses_goes_to_another():
    servers = Servers(
        2, lambda server, prompt: RequestRejected("too long", "") if server == 0 <= prompt else 0
    )
    assert servers.run(6) == {1: 6}


@pytest.mark.parametrize("failure", [ServerUnavailable("HTTP 500"), RequestRejected("HTTP 400", "")])
def test_a_sample_that_fails_everywhere_ends_the_run_after_those_before_it(failure):
    results = Servers(3, lambda server, prompt: failure if prompt == 4 else 0.001).results([5] * 30)
    assert [int(next(results)[0]) for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(NoServer) as error:
        next(results)
    assert str(error.value).count(str(failure)) == 3


def test_ranks_begin_at_different_servers_and_take_turns(monkeypatch):
    used = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        servers = Servers(3)
        for _ in range(3):  # as in online capture, with one sample for each step
            servers.run(1)
        used.append([server for server, prompt in servers.answered if prompt != PROBE])
    assert used == [[0, 1, 2], [1, 2, 0], [2, 0, 1]]


def test_two_spellings_of_one_server_count_once():
    settings = CaptureSettings(backend="vllm", url=["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"])
    assert ServerPool(settings, None, 1).urls == ["http://127.0.0.1:1"]
