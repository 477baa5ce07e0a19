"""From rows with images to features, through the stages and on several ranks."""

import json
from functools import partial

import pytest
import torch

from eagle3_mla.cli.pipeline.stages import run_to_features
from eagle3_mla.data.maintenance.pruning import prune
from eagle3_mla.data.stores.tokens import SPLITS, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile
from eagle3_mla.model.vision.encoders import KimiEncoder
from tests.fixtures.chats import assistant, user
from tests.fixtures.image_capture import assert_is_transformers, image_tokens, save_k3_with_images
from tests.fixtures.image_rows import said, shown
from tests.fixtures.jobs import Job, assert_same_learning
from tests.fixtures.node_ranks import run_ranks
from tests.fixtures.servable_targets import command
from tests.fixtures.small_recipes import AUX, capture_small, small_recipe
from tests.fixtures.vision_targets import picture, vision_target

pytestmark = pytest.mark.integration


def write_rows(path, seeds):
    """Each row begins with the same long text and picture, and then has a picture of its own."""
    rows = [
        [
            user([said("Look closely. " * 10), shown(picture(0)), shown(picture(seed)), said("Which?")]),
            assistant(f"It is picture {seed}."),
        ]
        for seed in seeds
    ]
    rows.append([user("No picture?"), assistant("None at all.")])
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def recipe_of(target, folder, data, settings=None):
    given = {
        "data.path": data,
        "draft.aux_layers": list(AUX),
        "data.held_out": 0.2,
        "capture.shard_tokens": 999,
    }
    return small_recipe(target, folder, given | (settings or {}))


def assert_run_is_transformers(target, recipe, features):
    tokens = TokenStore(recipe.tokens_dir)
    assert tokens.has_images
    for split in SPLITS:
        for index in range(len(tokens[split])):
            sample = tokens[split][index]
            item = features[split][index]
            last = sample.label_positions[-1] + 1  # recorded states end here
            item.aux[last:] = torch.cat([*target.states(sample.tokens, sample.images)[list(AUX), last:]], 1)
            assert_is_transformers(target, sample, item)


@pytest.fixture
def kimi(tmp_path_factory):
    return vision_target(tmp_path_factory, "kimi-k2.5")


def test_answers_that_record_their_states_run_the_tower_once_for_an_image(
    kimi, tmp_path, monkeypatch, capsys
):
    runs = []
    forward = KimiEncoder.forward
    monkeypatch.setattr(KimiEncoder, "forward", lambda self, pixels: runs.append(1) or forward(self, pixels))
    answering = {"backend": "local", "record_features": "true", "max_new_tokens": 6, "batch_size": 2}
    settings = {f"data.regenerate.{key}": value for key, value in answering.items()}
    recipe = recipe_of(
        kimi.folder, tmp_path / "run", write_rows(tmp_path / "rows.jsonl", [1, 2, 3]), settings
    )
    features = run_to_features(recipe)
    assert "4 of 4 samples were recorded" in capsys.readouterr().out
    assert len(runs) == 4
    assert_run_is_transformers(kimi, recipe, features)


def test_a_pruned_store_keeps_the_vectors_that_a_deleted_sample_held(kimi, tmp_path):
    store = {"capture.dir": tmp_path / "store"}
    run_to_features(
        recipe_of(kimi.folder, tmp_path / "a", write_rows(tmp_path / "a.jsonl", range(1, 7)), store)
    )
    kept = recipe_of(kimi.folder, tmp_path / "b", write_rows(tmp_path / "b.jsonl", [2, 4, 6]), store)
    run_to_features(kept)
    assert prune(tmp_path / "store", [tmp_path / "b"]).samples == 3
    assert command("verify", tmp_path / "store").exit_code == 0
    shards = {path: path.stat().st_mtime_ns for path in (tmp_path / "store").glob("*.safetensors")}
    assert_run_is_transformers(kimi, kept, run_to_features(kept))
    assert shards == {path: path.stat().st_mtime_ns for path in (tmp_path / "store").glob("*.safetensors")}

    path = max(shards, key=lambda path: path.stat().st_size)
    with path.open("r+b") as file:
        file.seek(SafetensorsFile(path).extent("image_vectors").start)
        file.write(b"spoil")
    result = command("verify", tmp_path / "store")
    assert result.exit_code == 1 and "checksum" in result.output


def test_kimi_k3_is_refused_before_any_answer_is_asked_for(tmp_path):
    save_k3_with_images(tmp_path / "k3")
    settings = {
        "target.trust_remote_code": "true",
        "data.regenerate.backend": "server",
        "data.regenerate.url": "http://127.0.0.1:1",
    }
    recipe = recipe_of(tmp_path / "k3", tmp_path / "run", write_rows(tmp_path / "rows.jsonl", [1]), settings)
    with pytest.raises(UserError, match=r"\(Kimi-K3\) is not in transformers"):
        run_to_features(recipe)


def test_transformers_is_refused_for_mistral_before_any_answer_is_written(tmp_path, tmp_path_factory):
    folder = vision_target(tmp_path_factory, "mistral-large-3").folder
    settings = {"capture.backend": "transformers", "data.regenerate.backend": "local"}
    recipe = recipe_of(folder, tmp_path / "run", write_rows(tmp_path / "rows.jsonl", [1]), settings)
    with pytest.raises(UserError, match=r"has no config\.json"):
        run_to_features(recipe)
    assert not recipe.answers_file.exists()


STREAMED = {"capture.backend": "streamed", "capture.stream_tokens": 200}


def the_stage(target, folder, rank):
    capture_small(target, folder, STREAMED, TokenStore(folder / "tokens"))


@pytest.mark.slow
def test_the_ranks_of_a_node_give_transformers_states(kimi, tmp_path):
    tokens = image_tokens(kimi, tmp_path)
    assert run_ranks(partial(the_stage, kimi.folder, tmp_path), tmp_path, 2) == [None, None]
    store = capture_small(kimi.folder, tmp_path, STREAMED, tokens)
    for index in range(len(tokens["train"])):
        assert_is_transformers(kimi, tokens["train"][index], store["train"][index])


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ("capture.mode=rolling", "capture.disk_gb=0.0005", "capture.backend=streamed")),
        (1, ("capture.mode=online",)),
        pytest.param(2, ("capture.mode=online", "capture.backend=streamed"), marks=pytest.mark.slow),
    ],
)
def test_every_mode_learns_what_stored_features_teach(kimi, job_recipe, tmp_path, ranks, settings):
    rows = write_rows(tmp_path / "rows.jsonl", range(1, 7))
    given = (f"target.model={kimi.folder}", f"data.path={rows}", "capture.dtype=float32", "train.steps=2")
    stored = Job(job_recipe, tmp_path / "stored", given).run()
    other = stored.but(*settings, folder="other")
    other.run() if ranks == 1 else other.start(ranks).wait()
    assert_same_learning(other, stored)
