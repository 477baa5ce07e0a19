"""The client that regeneration, capture and evaluation share."""

import asyncio
import threading
import time

import pytest

from eagle3_mla.data.server_client import Client, server_urls
from eagle3_mla.errors import UserError
from tests.stand_ins.chat_server import chat_server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with chat_server() as running:
        yield running


@pytest.mark.parametrize(
    ("path", "root", "api"),
    [
        *((path, "", "/v1") for path in ("", "/", "/v1", "/v1/", "/v1/chat/completions")),
        ("/team/v1", "/team", "/team/v1"),
        ("/api/v4/chat/completions", "/api/v4", "/api/v4"),
    ],
)
def test_any_spelling_of_an_address_gives_the_root_and_the_api(path, root, api):
    host = "http://127.0.0.1:8000"
    assert server_urls(host + path) == (host + root, host + api)


@pytest.mark.parametrize("address", ["127.0.0.1:8000", "localhost:8000", "http://", "http://127.0.0.1:port"])
def test_what_is_no_address_is_refused_before_any_request(address):
    with pytest.raises(UserError, match="no valid address"):
        server_urls(address)


def test_the_portal_works_inside_a_running_event_loop(server):
    async def cell():
        client = Client(server.url, 1)
        with client.portal() as portal:
            return portal.call(client.post, client.api_url, {"n": 1}, dict)

    server.respond = lambda body: {"twice": 2 * body["n"]}
    assert asyncio.run(cell()) == {"twice": 2}


def test_leaving_the_portal_cancels_the_requests_in_flight(server):
    arrived, client = threading.Event(), Client(server.url, 1, timeout=20)
    server.respond = lambda _: arrived.set() or "stall"
    with client.portal() as portal:
        reply = portal.start_task_soon(client.post, client.api_url, {}, dict)
        assert arrived.wait(20)
        start = time.monotonic()
    assert reply.cancelled() and time.monotonic() - start < 10
