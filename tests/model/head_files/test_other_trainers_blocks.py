"""Block heads with the settings that SpecForge and TorchSpec write."""

import json

import pytest
import torch
from typer.testing import CliRunner

from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.findings import SGLANG, VLLM, Effect, verdict
from tests.fixtures.block_heads import edit_section, exported_block_head
from tests.fixtures.other_trainers_heads import edit_config, edit_tensors, read_config, read_tensors
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.servable_targets import command, servable_target


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return servable_target(tmp_path_factory, "v3")


def block_head(target, folder, variant="dspark", engine=None):
    """Another trainer's head has no checksums of ours."""
    edit_tensors(exported_block_head(target, folder, variant, engine))
    return folder


def with_norms(head):
    width = read_config(head)["hidden_size"]
    generator = torch.Generator().manual_seed(1)
    norms = {f"fc_norm.{index}.weight": torch.rand(width, generator=generator) + 0.5 for index in range(3)}
    edit_tensors(head, norms)
    edit_config(head, fc_norm=True)
    return head


def decoded(target, head):
    file = head.parent / "report.json"
    arguments = ["--target", target, "--draft", head, "--json", file]
    arguments += ["--limit", 1, "--max-new-tokens", 8, "--timed", 0]
    result = CliRunner().invoke(eval_accept.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(file.read_text())["outputs"]


def test_specforges_projector_type_changes_nothing(target, tmp_path):
    head = block_head(target, tmp_path / "head", engine="sglang")
    weights = ModelWeights(str(target))
    before = load_head(head, weights).config, check_files(str(head), str(target)).findings
    edit_section(head, projector_type="dspark")
    assert (load_head(head, weights).config, check_files(str(head), str(target)).findings) == before
    result = command("export", head, "--out", tmp_path / "out", "--target", target, "--engine", "vllm")
    assert result.exit_code == 0, result.output
    assert load_head(tmp_path / "out", weights).config == before[0]


@pytest.mark.parametrize(("variant", "projector"), [("dspark", "domino"), ("dflash2", "dspark")])
def test_any_other_projector_is_refused(target, tmp_path, variant, projector):
    head = block_head(target, tmp_path / "head", variant, "sglang")
    edit_section(head, projector_type=projector)
    with pytest.raises(UserError, match=f"its projector_type is {projector}"):
        load_head(head, ModelWeights(str(target)))


@pytest.mark.parametrize("variant", ["dspark", "dflash2"])
@torch.no_grad()
def test_torchspecs_fc_norm_norms_each_aux_state_before_the_projection(target, tmp_path, variant):
    folder = with_norms(block_head(target, tmp_path / "head", variant))
    stored = read_tensors(folder)
    eps = read_config(folder)["rms_norm_eps"]
    projection, norm = ("context_proj", "context_norm") if variant == "dspark" else ("fc", "hidden_norm")

    def normed(x, name):
        return stored[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    width = len(stored[f"{norm}.weight"])
    generator = torch.Generator().manual_seed(0)
    states = [size * torch.randn(5, width, generator=generator) for size in (0.003, 1, 300)]
    joined = torch.cat([normed(state, f"fc_norm.{index}") for index, state in enumerate(states)], -1)
    expected = normed(joined @ stored[f"{projection}.weight"].T, norm)
    head = load_head(folder, ModelWeights(str(target)))
    torch.testing.assert_close(head.project(torch.cat(states, -1)), expected)


def test_a_head_with_fc_norm_decodes_and_its_norms_must_match_its_config(target, tmp_path):
    head = block_head(target, tmp_path / "head")
    plain = decoded(target, head)
    assert decoded(target, with_norms(head)) == plain
    edit_tensors(head, drop=["fc_norm.1.weight"])
    with pytest.raises(UserError, match=r"fc_norm\.1\.weight"):
        load_head(head, ModelWeights(str(target)))


def test_fine_tuning_trains_the_norms_and_ships_them(target, tmp_path):
    start = with_norms(block_head(target, tmp_path / "start"))
    settings = {
        "target.model": target,
        "output_dir": tmp_path / "run",
        "data.path": write_conversations(tmp_path / "rows.jsonl"),
        "data.held_out": 0,
        "capture.max_perplexity": 1e9,
        "draft.init_from": start,
        "train.steps": 2,
        "train.export_dtype": "float32",
    }
    (tmp_path / "recipe.yaml").write_text("{}")
    result = command(
        "train", tmp_path / "recipe.yaml", *(f"{key}={value}" for key, value in settings.items())
    )
    assert result.exit_code == 0, result.output
    assert read_config(tmp_path / "run/head")["fc_norm"] is True
    before, after = (read_tensors(head)["fc_norm.2.weight"] for head in (start, tmp_path / "run/head"))
    assert 0 < (after - before).abs().max() < 0.1


@pytest.mark.parametrize(("engine", "effect"), [(VLLM, Effect.REFUSES), (SGLANG, Effect.MISREADS)])
def test_no_engine_is_promised_a_head_with_fc_norm(target, tmp_path, engine, effect):
    head = with_norms(block_head(target, tmp_path / "head", engine=engine.lower()))
    findings = check_files(str(head), str(target)).findings
    assert verdict(findings, engine) == effect
    assert any("fc_norm" in finding.problem and finding.is_fault() for finding in findings)
    with pytest.raises(UserError, match=r"cannot be exported for .*: it has fc_norm"):
        command("export", head, "--out", tmp_path / "out", "--target", target, "--engine", engine.lower())
