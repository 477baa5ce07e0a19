"""`--server` against stand-ins that speak as the two engines' sources do."""

import asyncio
import base64
import hashlib
import io
import itertools
import json
import random
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import astuple, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import PIL.Image
import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.vision.image import Image
from eagle3_mla.serving_eval.evaluate.from_server import decoding_speed, evaluate_server
from eagle3_mla.serving_eval.evaluate.server_counters import Completion, connect
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from tests.fixtures.chats import SMALL_TEMPLATES, TOOL_TURNS, TOOLS, user, write_rows
from tests.fixtures.image_rows import said, shown
from tests.fixtures.vision_targets import picture, vision_target

ROUNDS = [[65], [66, 67, 68], [69], [70, 71]]  # the prefill's token, then rounds that gain 3, 1 and 2


@contextmanager
def stand_in(engine, speculates=True, incremental=False, fault=None, bodies=None, processor=None):
    """With a `processor` it takes images, and `prompts` has the ids that it makes of them.

    The first round of a reply to an image gains 1 token in place of 3, and two more such rounds follow.
    """
    prompts = []
    counted = np.array([300, 200, 100, 0])  # rounds that accept 0 or more drafts, and so on. Not from zero

    def expanded(ids, urls):
        files = [base64.b64decode(url.removeprefix("data:image/png;base64,")) for url in urls]
        images = [Image(hashlib.sha256(f).hexdigest(), *PIL.Image.open(io.BytesIO(f)).size, f) for f in files]
        assert min(ids) >= 0
        return processor.expanded(ids, images) if images and processor else ids

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def reply(self, text, status=200):
            self.send_response(status)
            self.send_header(
                "Content-Type", "text/event-stream" if text.startswith("data:") else "text/plain"
            )
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            if self.path == "/v1/models":
                return self.reply(
                    json.dumps({"data": [{"id": "m", "owned_by": engine, "max_model_len": 200}]})
                )
            if self.path == "/server_info":
                return self.reply(json.dumps({"max_running_requests": 4}))
            lines = [f'vllm:spec_decode_num_drafts_total{{engine="0"}} {counted[0]:.1f}']
            lines.append('vllm:spec_decode_num_drafts_created{engine="0"} 1.7e9')
            name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
            lines += [f'{name}{{engine="0",position="{p}"}} {n:.1f}' for p, n in enumerate(counted[1:])]
            self.reply("\n".join(lines) if speculates else "vllm:num_requests_running 0")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            urls = body.get("image_data") or [part["url"] for part in body.get("content_parts", ())]
            vllm_route = "/inference/v1/generate" if urls else "/v1/completions"
            assert self.path == ("/generate" if engine == "sglang" else vllm_route)
            if engine == "vllm" and urls and not processor:
                return self.reply("Scale-out endpoints are disabled.", 403)
            if bodies is not None:
                bodies.append(body)
            if fault == "refuses":
                return self.reply("too long", 400)
            prompt = expanded(body.get("input_ids") or body.get("token_ids") or body["prompt"], urls)
            prompts.append(prompt)
            counted[:] += np.array([5, 1, 0, 0] if urls else [3, 2, 1, 0]) * (5 if fault == "shared" else 1)
            events, so_far = [], []
            for tokens in [[65], [66], [67], [68], *ROUNDS[2:]] if urls else ROUNDS:
                first = {} if so_far else {"prompt_token_ids": [max(token, 0) for token in prompt]}
                so_far = so_far + tokens
                meta = {"completion_tokens": len(so_far), "prompt_tokens": len(prompt)}
                if speculates and len(so_far) == 7:
                    meta["spec_correct_drafts_histogram"] = [4, 1] if urls else [1, 1, 1]
                native = {"output_ids": tokens if incremental else so_far, "meta_info": meta}
                events.append(
                    json.dumps(
                        native if engine == "sglang" else {"choices": [{"token_ids": tokens}], **first}
                    )
                )
            if fault == "fails":
                events[2:] = [json.dumps({"error": "out of memory"})]
            self.reply(
                "".join(f"data: {event}\n\n" for event in events + ["[DONE]"] * (fault != "breaks off"))
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", prompts
        finally:
            server.shutdown()


@pytest.fixture
def settings(tmp_path):
    rows = [{"category": category, "turns": ["one", "two"]} for category in "aab"]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return WorkloadSettings(str(tmp_path / "q.jsonl"), batch_size=2)


@pytest.mark.parametrize(("engine", "incremental"), [("vllm", False), ("sglang", False), ("sglang", True)])
def test_acceptance_comes_from_the_servers_counters(tiny_target, settings, engine, incremental):
    with stand_in(engine, incremental=incremental) as (url, prompts), stand_in(engine, False) as (plain, _):
        report = evaluate_server(str(tiny_target()), url + "/v1/", plain, settings)
    (head,) = report.heads
    assert (head.overall.acceptance.length, head.overall.acceptance.rounds) == (2, 18)
    assert head.overall.acceptance.by_position[:2] == [2 / 3, 1 / 3]
    assert {name: found.acceptance.rounds for name, found in head.by_category.items()} == {"a": 12, "b": 6}
    assert head.outputs == [list(range(65, 72))] * 6
    assert (head.diverged, head.speed.prompts, report.baseline.prompts) == (0, 2, 2)
    assert (
        tiny_tokenizer().decode(prompts[-1])
        == "<|user|>one<|end|><|assistant|>bcdefgh<|end|><|user|>two<|end|><|assistant|>"
    )


def test_each_batch_size_is_a_concurrency_and_a_point_of_the_load_curve(tiny_target, settings, monkeypatch):
    stream, running, most = httpx.AsyncClient.stream, [], []

    @asynccontextmanager
    async def counted(*arguments, **options):
        running.append(None)
        most.append(len(running))
        try:
            async with stream(*arguments, **options) as response:
                yield response
        finally:
            running.pop()

    monkeypatch.setattr(httpx.AsyncClient, "stream", counted)
    with stand_in("sglang") as (url, _), stand_in("sglang", False) as (plain, _):
        report = evaluate_server(
            str(tiny_target()), url, plain, replace(settings, batch_size=(1, 4), timed=1)
        )
    light, heavy = report.heads[0].load_curve
    assert (light.batch_size, light.speed.tokens, heavy.batch_size, heavy.speed.prompts) == (1, 6, 4, 4)
    assert max(most) == 4
    assert bool(heavy.speedup) != any("At batch size 4 there is no speed" in note for note in report.notes)


def test_a_servers_speed_counts_the_waits_that_no_prefill_overlaps():
    def completion(sent_at, *arrivals):
        return Completion([], sent_at, list(arrivals), ())

    quick = completion(0.5, (1, 1), (2, 9), (3, 4))
    refill = completion(3.1, (5, 1), (6, 2), (11, 9))
    slow = completion(0.5, (2, 1), (3, 3), (5, 9), (9, 5))
    speed = decoding_speed([[quick, refill], [slow]])
    assert astuple(speed) == (2, 4 + 2 + 3 + 5, 7 / 2, 1.5, 1 + 1 + 1 + 4)


def simulated_engine(size, gains, step=0.01, prefill=0.2, reply=96):
    """What the connections see of an engine whose prefills hold up every running request."""
    now = 0.0
    connections = [[Completion([], now, [], ())] for _ in range(size)]
    while any(len(own) == 1 for own in connections):
        running = [own[-1] for own in connections]
        now += step + prefill * sum(not each.arrivals for each in running)
        for own, each in zip(connections, running, strict=True):
            each.arrivals.append((now, next(gains) if each.arrivals else 1))
            if sum(count for _, count in each.arrivals) >= reply:
                own.append(Completion([], now, [], ()))
    return [[each for each in own if each.arrivals] for own in connections]


@pytest.mark.parametrize("size", [1, 4, 32])
def test_refills_do_not_count_against_the_head(size):
    draw = random.Random(0)
    uneven = (draw.choice([1, 5]) for _ in itertools.count())  # 3 tokens a step, in steps of the same length
    sides = [
        [simulated_engine(size, gains) for _ in range(32 // size)] for gains in (itertools.repeat(1), uneven)
    ]
    plain, drafted = (
        sum(speed.tokens for speed in speeds) / sum(speed.decode_seconds for speed in speeds)
        for speeds in ([decoding_speed(batch) for batch in side] for side in sides)
    )
    assert plain == pytest.approx(size / 0.01)
    assert drafted / plain == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("vllm", {"speculates": False}, "draft head"),
        ("sglang", {"speculates": False}, "draft head"),
        ("vllm", {"fault": "refuses"}, "HTTP 400 'too long'"),
        ("vllm", {"fault": "shared"}, "Other clients are using it"),
        ("sglang", {"fault": "breaks off"}, "broke off"),
        ("vllm", {"fault": "fails"}, "failed a request: 'out of memory'"),
    ],
)
def test_a_server_that_cannot_be_measured_says_why(tiny_target, settings, engine, options, message):
    with stand_in(engine, **options) as (url, _), pytest.raises(UserError, match=message):
        evaluate_server(str(tiny_target()), url, None, settings)


def test_a_server_that_would_queue_a_batch_is_refused_before_any_request(tiny_target, settings):
    with stand_in("sglang") as (url, prompts), pytest.raises(UserError, match="--max-running-requests 5"):
        evaluate_server(str(tiny_target()), url, None, replace(settings, batch_size=(1, 5)))
    assert not prompts


def test_a_server_that_is_not_listening_is_named(tiny_target, settings):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Cannot reach"):
            evaluate_server(str(tiny_target()), f"http://127.0.0.1:{held.getsockname()[1]}", None, settings)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_request_carries_its_settings_and_works_inside_a_running_event_loop(engine):
    async def cell():
        with stand_in(engine, bodies=bodies) as (url, _), connect(url, 1) as server:
            return server.complete([Request([1, 2], 9)], Sampling(temperature=0.5, top_p=0.9, top_k=7), (3,))

    bodies = []
    [completion] = asyncio.run(cell())
    assert completion.tokens == list(range(65, 72)) and completion.first_at < completion.last_at
    sent = bodies[0].get("sampling_params", bodies[0])
    assert [sent[name] for name in ("temperature", "top_p", "top_k", "stop_token_ids")] == [0.5, 0.9, 7, [3]]
    assert sent["max_new_tokens" if engine == "sglang" else "max_tokens"] == 9


def test_a_server_is_sent_the_tools_and_their_results(tiny_target, tmp_path):
    (tmp_path / "t.jinja").write_text(
        SMALL_TEMPLATES["plain"].replace("{{ tools | tojson }}", "{{ tools[0].function.name }}")
    )
    rows = write_rows(tmp_path / "q.jsonl", [{"messages": TOOL_TURNS[:3], "tools": TOOLS}])
    settings = WorkloadSettings(str(rows), timed=0, chat_template=str(tmp_path / "t.jinja"))
    with stand_in("vllm") as (url, prompts):
        evaluate_server(str(tiny_target()), url, None, settings)
    [text] = map(tiny_tokenizer().decode, prompts)
    assert (
        text.startswith("<s>tools<m>sky<e>") and "Oslo" in text and text.endswith("=rain<e>\n<a>assistant<m>")
    )


@pytest.fixture
def smolvlm(tmp_path_factory):
    return vision_target(tmp_path_factory, "smolvlm")


@pytest.fixture
def with_images(tmp_path):
    contents = [[shown(picture(1)), said("a"), shown(picture(2, 9, 30))], "b", [shown(picture(3))], "c"]
    rows = write_rows(tmp_path / "q.jsonl", [{"messages": [user(content)]} for content in contents])
    return WorkloadSettings(str(rows), batch_size=3, timed=3)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_images_go_along_and_are_counted_apart(smolvlm, with_images, engine):
    """An image's ids are drawn from its bytes, so equal prompts show that the server got the very files."""
    served = {"processor": smolvlm.processor()}
    with stand_in(engine, **served) as (url, prompts), stand_in(engine, False, **served) as (plain, others):
        report = evaluate_server(str(smolvlm.folder), url, plain, with_images)
    ours = [turn.prompt for turn in Workload.load(str(smolvlm.folder), 200, with_images).first_turns.values()]
    assert sorted(prompts[-4:]) == sorted(ours) and ours[0] in others
    lengths = {name: found.acceptance.length for name, found in report.heads[0].by_images.items()}
    assert lengths == {"with images": 6 / 5, "without images": 2}
    assert report.conditions.with_images == 2 and not any("The server makes" in note for note in report.notes)


def test_mistrals_prompt_reaches_vllm_expanded_and_sglang_with_one_marker(tmp_path_factory):
    target = vision_target(tmp_path_factory, "mistral-large-3")
    sample = target.sample([5], picture(0, 16, 16), reply=1)
    request = Request(sample.tokens.tolist(), 1, images=sample.images)
    for engine, expected in (("vllm", [5, 18, 18, 19, 18, 18, 20, 40]), ("sglang", [5, 18, 40])):
        with stand_in(engine) as (url, _), connect(url, 1) as server:
            assert server.unexpanded(request, target.processor()).prompt == expected


@pytest.mark.parametrize(
    ("engine", "message"), [("vllm", "--enable-scale-out"), ("sglang", "ignores images")]
)
def test_a_server_that_takes_no_images_is_refused_before_any_timing(smolvlm, with_images, engine, message):
    with stand_in(engine) as (url, prompts), pytest.raises(UserError, match=message):
        evaluate_server(str(smolvlm.folder), url, None, with_images)
    assert len(prompts) <= 1


def test_a_server_with_other_image_options_is_noticed(smolvlm, with_images):
    options = {"do_image_splitting": False}
    target = str(smolvlm.folder)
    with stand_in("vllm", processor=smolvlm.processor(**options)) as (url, _):
        assert "--image-options" in str(evaluate_server(target, url, None, with_images).notes)
        assert "--image-options" not in str(evaluate_server(target, url, None, with_images, options).notes)
        with (
            stand_in("vllm", False, processor=smolvlm.processor()) as (plain, _),
            pytest.raises(UserError, match="speeds cannot be compared"),
        ):
            evaluate_server(target, url, plain, with_images)
