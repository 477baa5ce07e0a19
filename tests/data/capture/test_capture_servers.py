"""Capture from a server, against stand-ins. `tests/engines` has the real vLLM."""

import json
import os
import shlex
import socket
from contextlib import ExitStack

import pytest
import torch

from benchmarks.tiny_targets import load_oracle
from eagle3_mla.data import server_client as client
from eagle3_mla.data.capture.backends import by_vllm as from_vllm
from eagle3_mla.data.capture.backends.by_server import InFlightLimit
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import public_settings
from tests.fixtures.feeds import batches_of, open_feed
from tests.fixtures.small_recipes import (
    AUX,
    assert_states_are_the_oracles,
    capture_with,
    only_features,
    random_tokens,
    small_recipe,
)
from tests.stand_ins.state_servers import Sglang, Vllm, serving

pytestmark = pytest.mark.integration

BOTH = pytest.mark.parametrize("kind", [Vllm, Sglang])


def printed_command(recipe, aux=AUX):
    return shlex.split(server_advice(recipe, TargetSpec.of_recipe(recipe).open(), aux).splitlines()[-1])


@pytest.fixture(scope="module")
def oracle(tiny_target):
    return load_oracle(tiny_target("v3-plain"))


@pytest.fixture
def served(tiny_target, oracle, tmp_path, monkeypatch):
    """`served(kind)` is a stand-in, started by the printed command. Its `capture()` uses it."""
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(from_vllm, "APPEAR_SECONDS", 0.1)
    with ExitStack() as servers:

        def start(kind, settings=None, aux=AUX):
            server = kind(oracle)
            given = {
                "capture.backend": kind.__name__.lower(),
                "capture.url": servers.enter_context(serving(server)),
            }
            given |= {"capture.concurrency": 3, "capture.retries": 3, **(settings or {})}
            server.recipe = small_recipe(tiny_target("v3-plain"), tmp_path, given)
            server.tokens = random_tokens(tmp_path, (9, 70, 19, 33, 12), held_out=(14,))
            server.start(printed_command(server.recipe, aux))
            server.capture = lambda: capture_with(server.recipe, server.tokens, aux)
            return server

        yield start


@BOTH
@pytest.mark.parametrize("aux", [AUX, (3, 7), (8,)])
def test_the_printed_command_gives_the_states_of_transformers(served, oracle, kind, aux, capsys):
    server = served(kind, aux=aux)
    assert_states_are_the_oracles(server.capture(), oracle, aux)
    assert 1 < server.most_in_flight <= 3
    assert shlex.join(printed_command(server.recipe, aux)) in capsys.readouterr().out
    assert not list(server.recipe.features_dir.glob("incoming/*"))


@pytest.mark.parametrize(
    ("kind", "faults"), [(Vllm, [503, "failed write", 429, None, "slow"]), (Sglang, [500, None, 429])]
)
def test_passing_faults_are_retried(served, oracle, kind, faults):
    server = served(kind, {"capture.timeout": 1})
    server.faults.extend(faults)
    assert_states_are_the_oracles(server.capture(), oracle)
    assert server.requests >= 6 + sum(fault is not None for fault in faults)


@BOTH
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("prefix cache", "states for 5 of 9 tokens"),
        ("other tokens", "other tokens than were sent"),
        ("no states", "hidden states"),
        (400, "refused a sample: HTTP 400"),
    ],
)
def test_a_result_that_does_not_match_its_tokens_stops_the_first_request(served, kind, fault, message):
    server = served(kind)
    server.faults.append(fault)
    with pytest.raises(UserError, match=f"{message}.*Start the server like this"):
        server.capture()
    assert server.requests == 1
    assert not list(server.recipe.features_dir.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "layers", "message"),
    [
        (Vllm, [2, 4, 5], "3 layers of width 32, and 4 are needed"),
        (Sglang, [2, 4, 5, 7], r"\[1, 3, 4, 7\] are"),
    ],
)
def test_a_server_with_other_layers_is_refused(served, kind, layers, message):
    server = served(kind)
    server.layers = layers
    with pytest.raises(UserError, match=message):
        server.capture()


def test_a_vllm_that_was_started_for_as_many_other_layers_is_refused(served):
    server = served(Vllm)
    server.start(printed_command(server.recipe, (2, 4, 6)))
    with pytest.raises(UserError, match=r"layers \[2, 4, 6, 8\], and \[2, 4, 5, 8\] are.*not pipeline"):
        server.capture()


def test_an_sglang_that_was_still_starting_has_its_layers_checked_too(served):
    server = served(Sglang)
    server.layers = [1, 3, 5, 7]
    server.faults.append(503)
    ready = server.info
    server.info = lambda: {} if server.requests < 2 else ready()
    with pytest.raises(UserError, match="captures the layers"):
        server.capture()


def test_a_folder_that_is_not_shared_is_named(served):
    server = served(Vllm)
    server.faults.append("other machine")
    with pytest.raises(UserError, match="not seen here: both need to share that folder"):
        server.capture()


def test_nothing_outside_the_shared_folder_is_read_or_deleted(served, tmp_path):
    server = served(Vllm)
    server.folder = tmp_path / "elsewhere"
    with pytest.raises(UserError, match=r"elsewhere.*capture\.server_dir is"):
        server.capture()
    assert len(list(server.folder.glob("*.safetensors"))) == 1


def test_a_server_that_goes_down_loses_no_finished_shard(served, oracle):
    server = served(Vllm, {"capture.concurrency": 1})
    server.faults.extend([None, None, *[503] * 50])
    with pytest.raises(UserError, match=r"failed 4 time\(s\): HTTP 503"):
        server.capture()
    store = only_features(server.recipe.features_dir)
    assert store["train"].present.tolist() == [True, True, False, False, False]
    server.faults.clear()
    assert_states_are_the_oracles(server.capture(), oracle)


@BOTH
def test_a_nan_from_the_server_skips_one_sample(served, kind, capsys):
    server = served(kind)
    server.faults.append("nan")
    assert not server.capture()["train"][0].sample.mask.any()
    assert "are skipped: 0." in capsys.readouterr().err


@BOTH
@pytest.mark.parametrize("mode", ["rolling", "online"])
def test_training_can_take_its_features_from_a_server(served, kind, mode):
    settings = {"capture.mode": mode, "capture.disk_gb": 6e-5, "train.batch_labels": 40, "train.epochs": 1}
    server = served(kind, settings)
    head = derive_head_config(TargetSpec.of_recipe(server.recipe).open().config, aux_layers=AUX)
    feed = open_feed(server.recipe, server.tokens, head, store=server.capture())
    assert server.requests == 1
    packs = [pack for batch in batches_of(feed) for pack in batch.packs]
    assert sum(len(pack.final) for pack in packs) == 9 + 70 + 19 + 33 + 12 - 5 * 5
    assert server.requests == 6


@pytest.mark.parametrize(
    ("backend", "flag"), [("vllm", "--hf-overrides"), ("sglang", "--json-model-override-args")]
)
def test_the_command_carries_the_recipes_index_cache(tiny_target, tmp_path, backend, flag):
    settings = {"capture.backend": backend, "capture.url": "http://127.0.0.1:1", "target.index_topk_freq": 4}
    command = printed_command(small_recipe(tiny_target("v32"), tmp_path, settings))
    assert json.loads(command[command.index(flag) + 1]) == {"index_topk_pattern": "FFSSSFSS"}


def test_files_that_a_killed_run_left_are_deleted_and_recent_ones_are_not(served):
    server = served(Vllm)
    server.capture()
    old, recent = (server.folder / f"{name}.safetensors" for name in ("old", "recent"))
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    next(server.recipe.features_dir.glob("*.safetensors")).unlink()
    server.capture()
    assert list(server.folder.iterdir()) == [recent]


def test_vllm_gets_room_for_the_longest_sample_and_the_token_that_it_must_generate(tiny_target, tmp_path):
    settings = {"capture.backend": "vllm", "capture.url": "http://127.0.0.1:1", "data.max_length": 100}
    command = printed_command(small_recipe(tiny_target("v3-plain"), tmp_path, settings))
    assert command[command.index("--max-model-len") + 1] == "101"


def test_sglang_is_refused_for_a_state_that_it_cannot_give(served):
    with pytest.raises(UserError, match="aux layers from 2 on"):
        served(Sglang, aux=(1, 4))


LENGTHS = (9, 70, 19, 33, 12, 41, 25, 8)


@pytest.fixture
def cluster(tiny_target, oracle, tmp_path, monkeypatch):
    """`cluster(kind, 3)` gives stand-ins and what captures from them. `dead` addresses come first."""
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(from_vllm, "APPEAR_SECONDS", 0.1)
    with ExitStack() as held:

        def start(kind, count, dead=0):
            servers, urls = [kind(oracle) for _ in range(count)], []
            for _ in range(dead):
                not_listening = held.enter_context(socket.socket())
                not_listening.bind(("127.0.0.1", 0))
                urls.append(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
            urls += [held.enter_context(serving(server)) for server in servers]
            given = {"capture.backend": kind.__name__.lower(), "capture.url": f"[{','.join(urls)}]"}
            given |= {"capture.concurrency": 1, "capture.retries": 2}
            recipe = small_recipe(tiny_target("v3-plain"), tmp_path, given)
            tokens = random_tokens(tmp_path, LENGTHS, held_out=(14,))
            for server, url in zip(servers, urls[dead:], strict=True):
                server.start(printed_command(recipe))
                server.url = url
            return servers, lambda: capture_with(recipe, tokens, AUX)

        yield start


@BOTH
def test_live_servers_share_the_samples_of_a_dead_one(cluster, oracle, kind, capsys):
    servers, run = cluster(kind, 2, dead=1)
    assert_states_are_the_oracles(run(), oracle)
    after_the_probe = [server.lengths[1:] for server in servers]
    assert all(after_the_probe)
    assert sorted(after_the_probe[0] + after_the_probe[1]) == sorted((*LENGTHS, 14))
    assert capsys.readouterr().err.count("It is skipped") == 1


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(Vllm, "layers"), (Vllm, "weights"), (Vllm, "folder"), (Sglang, "layers"), (Sglang, "weights")],
)
def test_a_server_with_other_states_gets_no_sample(cluster, oracle, kind, fault, capsys):
    (wrong, *_), run = cluster(kind, 3)
    if fault == "layers":
        wrong.layers[2] += 1
    elif fault == "weights":
        with torch.no_grad():
            wrong.model.model.embed_tokens.weight.copy_(oracle.model.embed_tokens.weight.roll(1, 0))
    else:
        wrong.faults.append("other machine")
    assert_states_are_the_oracles(run(), oracle)
    assert wrong.requests == 1
    assert f"The server at {wrong.url} " in capsys.readouterr().err


def test_two_servers_that_disagree_stop_the_capture_before_any_sample(cluster, tmp_path):
    servers, run = cluster(Vllm, 2)
    servers[0].layers[2] += 1
    with pytest.raises(UserError, match="give different states") as error:
        run()
    assert all(server.url in str(error.value) and server.requests == 1 for server in servers)
    assert not list(tmp_path.glob("features/*.safetensors"))


def test_a_server_that_comes_up_late_with_other_states_gets_no_sample(cluster, oracle):
    (wrong, *_), run = cluster(Vllm, 3)
    wrong.layers[2] += 1
    wrong.faults.extend([503] * 3)
    assert_states_are_the_oracles(run(), oracle)
    assert (wrong.requests, len(wrong.lengths)) == (4, 1)


def test_rounding_is_no_disagreement(cluster):
    servers, run = cluster(Vllm, 2)
    exact = servers[1].states
    servers[1].states = lambda *given: exact(*given).bfloat16()
    run()
    assert all(len(server.lengths) > 1 for server in servers)


def test_when_all_servers_die_one_error_names_each_and_the_next_run_goes_on(cluster, oracle, tmp_path):
    servers, run = cluster(Sglang, 2)
    for server in servers:
        server.faults.extend([None] * 3 + [503] * 50)
    with pytest.raises(UserError, match=r"(?s)No server of capture\.url.*Finished shards are kept") as error:
        run()
    assert all(f"{server.url} failed" in str(error.value) for server in servers)
    kept = int(only_features(tmp_path / "features")["train"].present.sum())
    assert kept >= 2
    for server in servers:
        server.faults.clear()
        server.lengths.clear()
    assert_states_are_the_oracles(run(), oracle)
    assert sum(len(server.lengths) - 1 for server in servers) <= len(LENGTHS) + 1 - kept


def capture_settings(tmp_path, **settings):
    given = {"backend": "sglang", "url": "http://127.0.0.1:1", **settings}
    return small_recipe("a/b", tmp_path, {f"capture.{key}": value for key, value in given.items()}).capture


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("[]", "needs a url"),
        ("[http://127.0.0.1:1, 127.0.0.1:2]", "needs a url"),
        ("[http://127.0.0.1:1, 'http://me:SECRET@127.0.0.1:2']", "only from the environment"),
        ("[http://127.0.0.1:1, 'http://127.0.0.1:2?key=SECRET']", "only from the environment"),
        ("http://127.0.0.1:1,http://127.0.0.1:2", "as a list"),
    ],
)
def test_every_address_of_a_list_is_checked_and_no_key_is_repeated(tmp_path, url, message):
    with pytest.raises(UserError, match=message) as error:
        capture_settings(tmp_path, url=url)
    assert "SECRET" not in str(error.value)


def test_no_address_of_a_list_is_published(tmp_path):
    settings = capture_settings(tmp_path, url="[http://127.0.0.1:1, http://127.0.0.1:2]")
    assert len(settings.urls) == 2
    assert "127.0.0.1" not in json.dumps(public_settings(settings))


def test_sglangs_states_are_counted_as_json(tmp_path):
    """One Kimi-K3 sample of 32,768 tokens is 15 GB of text, and 45 GB once parsed."""
    in_flight = InFlightLimit(capture_settings(tmp_path), hidden_size=7168, aux_count=5)
    assert in_flight.tokens < 32768
    assert 60e9 < in_flight.host_bytes(32768) < 120e9
    assert InFlightLimit(capture_settings(tmp_path, tokens_in_flight=99), 7168, 5).tokens == 99


def test_a_server_scores_the_built_in_text_too(served, oracle, capsys):
    server = served(Vllm, {"capture.max_perplexity": 10, "capture.implausible": "warn"})
    assert_states_are_the_oracles(server.capture(), oracle)
    assert "on a built-in text it is" in capsys.readouterr().err
