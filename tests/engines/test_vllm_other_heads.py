"""Exported EAGLE heads and MTP layers in the real vLLM engine, against `eval-accept`."""

from dataclasses import replace

import pytest

from benchmarks.tiny_targets import tiny_model, tiny_tokenizer
from tests.engines.ours import in_eval_accept
from tests.engines.trained import launch
from tests.engines.vllm_drafting import assert_same_drafting
from tests.fixtures.eagle_and_mtp import MISTRAL_END, add_mtp, save_mistral_target
from tests.fixtures.other_trainers_heads import edit_config
from tests.fixtures.servable_targets import SERVABLE, confident, new_run

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("settings", ["draft.layers=1", "draft.layers=2 draft.experts=true"])
def test_vllm_drafts_with_an_eagle_head_what_eval_accept_does(vllm, tmp_path_factory, tmp_path, settings):
    model = confident(tiny_model("mistral", **SERVABLE), MISTRAL_END)
    target = save_mistral_target(tmp_path / "target", model, "bfloat16", vision=False)
    case = launch(new_run(tmp_path_factory, target=target), f"draft.kind=eagle {settings}")
    assert_same_drafting(in_eval_accept(case, tmp_path), vllm(case))


def test_vllm_drafts_with_a_fine_tuned_mtp_layer_what_eval_accept_does(vllm, tmp_path_factory, tmp_path):
    model, target = confident(tiny_model("v3", **SERVABLE)), tmp_path / "target"
    model.save_pretrained(target)
    tiny_tokenizer().save_pretrained(target)
    edit_config(target, num_nextn_predict_layers=1)
    add_mtp(target, model, "v3", None, **SERVABLE)
    case = launch(new_run(tmp_path_factory, target=target), "draft.kind=mtp")
    ours = in_eval_accept(case, tmp_path)
    assert_same_drafting(ours, vllm(case))
    with pytest.raises(
        AssertionError, match=r"the drafted ids differ"
    ):  # so it was the export that vLLM served
        assert_same_drafting(ours, vllm(replace(case, head="mtp")))
