"""The pictures of `quickstart-images`."""

import pyarrow.parquet as pq
import pytest

from benchmarks.drawn_pictures import picture_rows
from eagle3_mla.cli import api
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe.loading import shipped_folder
from tests.fixtures.vision_targets import vision_target


def test_the_shipped_pictures_are_the_scripts_and_differ_from_one_another():
    shipped = pq.read_table(shipped_folder() / "samples" / "pictures.parquet").to_pylist()
    assert len({row["images"][0]["bytes"] for row in shipped}) == len(shipped) == 160
    asked = [row["messages"][0]["content"][1]["text"] for row in (*shipped[:8], *picture_rows(8, seed=0))]
    assert asked[:8] == asked[8:]


@pytest.mark.integration
def test_the_recipe_answers_pictures_and_text_with_one_tile_a_picture(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "smolvlm")
    small = ["data.max_rows=15", "data.regenerate.max_new_tokens=6", "data.max_dropped=0.9"]
    recipe = api.load_recipe(
        "quickstart-images", [f"target.model={target.folder}", f"output_dir={tmp_path}", *small]
    )
    api.run_stage(recipe, "prepare")
    samples = TokenStore(recipe.tokens_dir)["train"]
    assert set(samples.image_counts) == {0, 1}
    assert set(samples.image_tokens) == {0, target.processor().settings["tile_vectors"]}
