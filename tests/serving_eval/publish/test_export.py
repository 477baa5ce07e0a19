"""`export`, the serve commands, and fine-tuning a head."""

import json
import shutil
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
import torch
import yaml
from typer.testing import CliRunner

from benchmarks.tiny_targets import END, VOCAB
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import load_recipe
from eagle3_mla.serving_eval.engines.commands import ServeOptions, serve_commands
from eagle3_mla.train.first_weights.head import head_config, initial_head
from tests.fixtures import other_trainers_heads as published
from tests.fixtures.other_trainers_heads import edit_tensors, read_config, read_tensors, saved_head
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.servable_targets import command, finished_run

pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path_factory):
    return finished_run(tmp_path_factory)


@pytest.fixture
def target(run):
    return ModelWeights(str(run.target))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_checkpoint_of_a_moved_run_is_exported_with_no_other_argument(run, tmp_path, dtype):
    moved = shutil.copytree(run.folder, tmp_path / "moved")
    (checkpoint,) = (moved / "checkpoints").glob("step-*")
    assert "vllm serve" in command("export", checkpoint, "--dtype", dtype).output
    exported = moved / "exports" / checkpoint.name
    wanted = {name: weight.to(getattr(torch, dtype)) for name, weight in read_tensors(checkpoint).items()}
    wanted["embed_tokens.weight"] = read_tensors(run.target)["model.embed_tokens.weight"]
    torch.testing.assert_close(read_tensors(exported), wanted, rtol=0, atol=0)
    assert read_config(exported)["torch_dtype"] == dtype
    assert command("check", exported, "--no-measure").exit_code == 0


def test_pruning_keeps_the_tokens_of_most_conversations_with_their_rows_and_the_stop_token(run, tmp_path):
    command("export", run.folder, "-o", tmp_path / "pruned", "--vocab-size", 30)
    tensors, samples = read_tensors(tmp_path / "pruned"), TokenStore(run.folder / "tokens")["train"]
    kept = (tensors["d2t"] + torch.arange(30)).tolist()
    pairs = zip(samples, samples.conversations, strict=True)
    found = {(token, conversation) for s, conversation in pairs for token in s.tokens[s.mask].tolist()}
    seen = Counter(token for token, _ in found)
    counts = Counter({token: count for token, count in seen.items() if count >= 5})
    assert seen != counts
    ranked = sorted(range(VOCAB), key=lambda token: (token != END, -counts[token], token))
    assert kept == sorted(ranked[:30])
    assert torch.equal(tensors["lm_head.weight"], read_tensors(run.head)["lm_head.weight"][kept])
    command("export", tmp_path / "pruned", "-o", tmp_path / "smaller", "--vocab-size", 10)
    fewer = set((read_tensors(tmp_path / "smaller")["d2t"] + torch.arange(10)).tolist())
    assert fewer == set(ranked[:10])
    with pytest.raises(UserError, match="--vocab-size is 31"):
        command("export", tmp_path / "pruned", "-o", tmp_path / "larger", "--vocab-size", 31)


def test_an_export_never_replaces_anything_but_an_earlier_export(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, words in ((tmp_path, "not an earlier export"), (run.head, "being exported")):
        with pytest.raises(UserError, match=words):
            command("export", run.head, "-o", folder, "--overwrite")
    command("export", run.head, "-o", tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        command("export", run.head, "-o", tmp_path / "out", "--dtype", "float32")
    command("export", run.head, "-o", tmp_path / "out", "--dtype", "float32", "--overwrite")
    assert read_config(tmp_path / "out")["torch_dtype"] == "float32"
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--dtype", "float16"], "not finite in float16"),
        (["--vocab-size", 50], "--tokens"),
        (["--aux-layers", "2;4"], "with commas"),
        (["--aux-layers", "2,4"], "needs 3 aux layers"),
    ],
)
def test_an_export_that_cannot_be_right_writes_nothing(run, tmp_path, options, words):
    saved_head(run.target, tmp_path / "head")
    edit_tensors(tmp_path / "head", {"norm.weight": torch.full([64], 1e5)})
    with pytest.raises(UserError, match=words):
        command("export", tmp_path / "head", "--target", run.target, "-o", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="--target"):
        command("export", tmp_path / "head")


def test_the_serve_commands_reach_a_shell_with_odd_names_intact(tmp_path):
    target, head = "my target's $HOME", 'a "head"; `echo é` %s'
    commands = serve_commands(target, head, 4, 2, 7, ServeOptions((3, 5, 6), remote_code=True))
    for program in ("vllm", "python", "trtllm-serve"):
        (tmp_path / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / program).chmod(0o755)
    vllm, sglang, tensorrt = (
        subprocess.check_output(
            line, shell=True, cwd=tmp_path, env={"PATH": tmp_path}, text=True
        ).splitlines()
        for line in commands.values()
    )
    assert (vllm[1], vllm[-1]) == (target, "--trust-remote-code")
    assert json.loads(vllm[3]) == {"method": "eagle3", "model": head, "num_speculative_tokens": 4}
    assert sglang[3::2] == [target, "48", "triton", "EAGLE3", head, "unquant", "4", "2", "7"]
    options = yaml.safe_load((tmp_path / tensorrt[2]).read_text())["speculative_config"]
    assert (tensorrt[0], options["speculative_model"]) == (target, head)
    assert options["eagle3_layers_to_capture"] == [2, 4, 5]  # it names a layer by its output


def test_sglangs_token_count_for_a_chain_includes_the_root():
    commands = serve_commands("target", "head", 3, launch=ServeOptions((3, 5, 6), remote_code=False))
    assert commands["SGLang"].endswith("--speculative-num-draft-tokens 4")


@pytest.mark.parametrize(("family", "sparse"), [("v3", False), ("v32", True)])
def test_beside_a_sparse_target_sglang_gets_a_dense_back_end_for_the_head(
    tiny_target, tmp_path, family, sparse
):
    saved_head(tiny_target(family), tmp_path)
    line = serve_commands(str(tiny_target(family)), str(tmp_path))["SGLang"]
    assert ("--speculative-draft-attention-backend triton" in line) == sparse


def test_published_spellings_give_the_same_acceptance_in_eval_accept(run, tmp_path):
    arguments = [
        "--target",
        run.target,
        "--prompts",
        run.prompts,
        "--limit",
        2,
        "--timed",
        0,
        "--draft",
        run.head,
    ]
    for spelling in ("torchspec", "modelopt", "alias"):
        getattr(published, f"as_{spelling}")(shutil.copytree(run.head, tmp_path / spelling), run.target)
        arguments += ["--draft", tmp_path / spelling]
    arguments += ["--max-new-tokens", 24, "--json", tmp_path / "report.json"]
    CliRunner().invoke(eval_accept.app, list(map(str, arguments)), catch_exceptions=False)
    (length,) = {
        head["acceptance_length"] for head in json.loads((tmp_path / "report.json").read_text())["heads"]
    }
    assert length > 1.5


@pytest.fixture
def fine_tuning(run, tmp_path):
    """The overrides that fine-tune a published head on text with other token frequencies."""
    saved_head(run.target, tmp_path / "published", aux_layers=(2, 3, 6), fc_norm=False)
    published.as_torchspec(tmp_path / "published", run.target)
    data = [f"data.path={write_conversations(tmp_path / 'rows.jsonl', 12)}", "data.regenerate.backend=none"]
    return [
        f"output_dir={tmp_path / 'out'}",
        f"draft.init_from={tmp_path / 'published'}",
        "train.steps=2",
        *data,
    ]


def test_fine_tuning_keeps_the_vocabulary_and_layers(run, target, tmp_path, fine_tuning):
    output = command("train", run.recipe, *fine_tuning, "draft.vocab_size=40").output
    before, after = load_head(tmp_path / "published", target), load_head(tmp_path / "out/head", target)
    assert "draft.new_vocabulary=true" in output
    assert replace(after.config, lengths=None) == replace(before.config, lengths=None)
    assert after.config.aux_layers == (2, 3, 6)
    assert torch.equal(after.vocabulary, before.vocabulary)
    assert 0 < (after.fc.weight - before.fc.weight).abs().max() < 0.1


def test_a_new_vocabulary_is_asked_for_and_takes_the_rows_along(run, target, tmp_path, fine_tuning):
    overrides = [
        *fine_tuning,
        "draft.vocab_size=40",
        "draft.new_vocabulary=true",
        "train.export_dtype=float32",
    ]
    command("train", run.recipe, *overrides)
    before, after = load_head(tmp_path / "published", target), load_head(tmp_path / "out/head", target)
    tokens = TokenStore(tmp_path / "out/tokens")
    assert len(after.vocabulary) == 40
    assert set(tokens["train"].tokens[tokens["train"].mask].tolist()) <= set(after.vocabulary.tolist())
    stays = torch.isin(after.vocabulary, before.vocabulary)
    assert 0 < stays.sum() < 40
    old_rows = before.lm_head.weight[torch.isin(before.vocabulary, after.vocabulary)]
    assert torch.equal(after.lm_head.weight[stays], old_rows)

    resumed, latest = (
        ResolvedRun(load_recipe(run.recipe, overrides)),
        tmp_path / "out/checkpoints/step-00000002",
    )
    assert torch.equal(
        initial_head(resumed, resumed.head_config, tokens, latest).lm_head.weight, after.lm_head.weight
    )


@pytest.mark.parametrize("setting", ["draft.aux_layers=[2,4,5]", "draft.fc_norm=true"])
def test_fine_tuning_refuses_a_setting_that_the_head_was_not_trained_with(run, target, fine_tuning, setting):
    with pytest.raises(UserError, match="fine-tuning keeps"):
        head_config(load_recipe(run.recipe, [*fine_tuning, setting]), target)


def test_a_vocabulary_larger_than_the_datas_is_filled_in_order_and_shows_no_rare_token(
    run, target, tmp_path, fine_tuning
):
    with (tmp_path / "rows.jsonl").open("a") as file:
        print(json.dumps({"prompt": "Who?", "completion": "Ж" * 20}), file=file)
    overrides = [*fine_tuning, "draft.init_from=null", "draft.vocab_size=64", "data.held_out=0"]
    command("prepare", run.recipe, *overrides)
    tokens = TokenStore(tmp_path / "out/tokens")
    replies = Counter(token for s in tokens["train"] for token in set(s.tokens[s.mask].tolist()))
    seen = {token for token, count in replies.items() if count >= 5}
    assert 0 < len(seen) < 30
    assert max(replies.keys() - seen) > 100
    unseen = [token for token in range(VOCAB) if token not in seen][: 64 - len(seen)]
    resolved = ResolvedRun(load_recipe(run.recipe, overrides))
    head = initial_head(resolved, resolved.head_config, tokens)
    assert head.vocabulary.tolist() == sorted({*seen, *unseen})
