"""What `plan` counts for data with images."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.data.capture.stage import check_capture
from eagle3_mla.model.cost.tower import flops_per_vector
from tests.fixtures.image_rows import asked_about
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.stages import prepare
from tests.fixtures.vision_targets import picture, vision_target

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return vision_target(tmp_path_factory, "kimi-k2.5")


@pytest.mark.parametrize("rows", [20, 240])  # the second has too many images to be counted
def test_image_tokens_and_files_are_those_that_prepare_stores(target, tmp_path, rows):
    lines = []
    for number in range(rows):
        (tmp_path / f"{number}.png").write_bytes(picture(number, 16 + 8 * (number % 3)).read())
        lines.append(json.dumps(asked_about(f"{number}.png", "What?", f"It is picture {number}.")) + "\n")
    (tmp_path / "rows.jsonl").write_text("".join(lines))
    recipe = small_recipe(target.folder, tmp_path / "run", {"data.path": tmp_path / "rows.jsonl"})
    found = plan(recipe, hardware="H100")
    assert not recipe.output_dir.exists() and ("sampled" in found.text) == (rows > 200)
    stored = sum(
        int((sample.tokens < 0).sum()) for split in prepare(recipe).splits.values() for sample in split
    )
    assert found.image_tokens == pytest.approx(stored, rel=0.1) and "the vision tower does" in found.text

    files = sum(path.stat().st_size for path in tmp_path.glob("*.png"))
    others = found.feature_bytes + 5 * found.tokens
    larger = plan(recipe, hardware="H100", tokens=2 * found.tokens)
    assert larger.image_tokens == pytest.approx(2 * stored, rel=0.1)
    assert larger.disk_bytes - found.disk_bytes == pytest.approx(others + files, rel=0.1)


def test_the_towers_arithmetic_is_what_pytorch_counts(target, tmp_path):
    weights = check_capture(small_recipe(target.folder, tmp_path))
    encoder = weights.tower.load(torch.device("cpu"), torch.float32)
    pixels = weights.processor.pixels(picture(0, 64, 48))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        vectors = len(encoder(torch.as_tensor(pixels)))
    assert vectors * flops_per_vector(encoder, vectors) == pytest.approx(counter.get_total_flops(), rel=0.15)
