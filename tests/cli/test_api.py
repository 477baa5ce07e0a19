import pytest
import torch

from benchmarks.tiny_targets import load_oracle, tiny_tokenizer
from eagle3_mla.cli import api
from tests.fixtures.doc_blocks import blocks
from tests.fixtures.random_heads import write_conversations

pytestmark = pytest.mark.integration


def test_the_documented_example_trains_a_head_and_answers_as_transformers(tiny_target, tmp_path, monkeypatch):
    small = [f"target.model={tiny_target()}", f"data.path={write_conversations(tmp_path / 'rows.jsonl')}"]
    small += ["train.steps=2", f"output_dir={tmp_path / 'run'}"]
    load = api.load_recipe
    monkeypatch.setattr(api, "load_recipe", lambda name, overrides: load(name, [*overrides, *small]))
    exec(blocks("python.md", "python")[0], names := {})

    prompt = torch.tensor([tiny_tokenizer().encode("<|user|>Why is the sky blue?<|end|><|assistant|>")])
    expected = load_oracle(tiny_target()).generate(prompt, max_new_tokens=48, do_sample=False)
    assert names["answer"].tokens == expected[0, prompt.shape[1] :].tolist()
    assert names["answer"].acceptance_length >= 1
    exec(blocks("python.md", "python")[1], names)
    assert names["exported"].folder == tmp_path / "run" / "exports" / "head"
    with pytest.raises(api.UserError, match="There is no stage fit"):
        api.run_stage(names["recipe"], "fit")
    with pytest.raises(api.UserError, match="the decoder holds 512"):
        names["speculator"].generate([{"role": "user", "content": "Hi"}], max_new_tokens=600)


def test_run_stage_returns_what_it_did(job):
    recipe = job.but("train.steps=1", "serving.temperature=0.8").recipe
    prepared = api.run_stage(recipe, "prepare")
    assert (prepared.ran, prepared.rows.rows_read, prepared.head_dir) == (("prepare",), 18, None)
    assert api.run_stage(recipe, "capture").ran == ("capture",)
    trained = api.run_stage(recipe, "train")
    assert (trained.ran, trained.step, trained.head_dir) == (("train",), 1, job.folder / "head")
    again = api.run_stage(recipe, "train")
    assert (again.ran, again.held_out, again.temperature) == ((), trained.held_out, 0.8)

    report = api.evaluate(job.folder, features=str(job.folder), depth=2, temperature=0.8, dtype="float32")
    assert trained.held_out.acceptance_length == pytest.approx(report.heads[0].overall.acceptance.length)
    assert trained.held_out.interval[0] < trained.held_out.acceptance_length < trained.held_out.interval[1]
