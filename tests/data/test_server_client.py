"""The client that regeneration, capture and evaluation share."""

import asyncio
import socket
import threading
import time
from email.utils import formatdate

import pytest

from eagle3_mla.data.server_client import Client, ServerUnavailable, server_urls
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


def test_a_failure_says_whether_a_server_was_reached(server):
    server.respond = lambda _: "hang up"
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for port, connected in ((server.server_port, True), (not_listening.getsockname()[1], False)):
            client = Client(f"http://127.0.0.1:{port}", 1)
            with pytest.raises(ServerUnavailable) as failure, client.portal() as portal:
                portal.call(client.post, client.api_url, {}, dict)
            assert failure.value.connected is connected


def test_a_key_that_no_header_can_hold_is_refused_and_not_repeated(server, monkeypatch):
    monkeypatch.setenv("EAGLE3_API_KEY", "made\nup")
    with pytest.raises(UserError, match="EAGLE3_API_KEY has characters") as error:
        Client(server.url, 1)
    assert "made" not in str(error.value)


@pytest.mark.parametrize(
    ("ahead", "text", "seconds"), [(None, "7", 7), (60, None, 60), (-60, None, 0), (None, "soon", 0)]
)
def test_retry_after_may_be_seconds_or_a_date(server, ahead, text, seconds):
    server.respond = lambda _: 429
    server.retry_after = text or formatdate(time.time() + ahead, usegmt=True)
    client = Client(server.url, 1)
    with pytest.raises(ServerUnavailable) as failure, client.portal() as portal:
        portal.call(client.post, client.api_url, {}, dict)
    assert failure.value.retry_after == pytest.approx(seconds, rel=0.3)
