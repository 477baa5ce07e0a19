"""Mistral Large 3 as a target, in its native files."""

import json
import shutil

import pytest
import torch

from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.recipe import load_recipe
from tests.fixtures.eagle_and_mtp import MISTRAL_END, QUANTIZATIONS, mistral_target
from tests.fixtures.servable_targets import command

TOKENS = torch.randint(256, (1, 70), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@torch.no_grad()
def test_logits_and_states_equal_transformers_past_the_original_length(tmp_path_factory, quantization):
    folder, oracle = mistral_target(tmp_path_factory, quantization)
    target, expected = (
        load_target(ModelWeights(str(folder)), "float32"),
        oracle(TOKENS, output_hidden_states=True),
    )
    states = target(TOKENS, PackedScope.of([70], target.rope), aux_layers=(3, 8))
    torch.testing.assert_close(target.lm_head(states.final), expected.logits, atol=1e-4, rtol=1e-4)
    wanted = torch.cat([expected.hidden_states[3], expected.hidden_states[8]], -1)
    torch.testing.assert_close(states.aux, wanted, atol=1e-4, rtol=1e-4)


def test_decoding_equals_transformers_generate(tmp_path_factory):
    folder, oracle = mistral_target(tmp_path_factory)
    decoder = PlainDecoder(load_target(ModelWeights(str(folder)), "float32"), DecoderSettings(1, 64))
    (reply,) = generate_all(decoder, [Request(TOKENS[0, :10].tolist(), 30)])
    expected = oracle.generate(TOKENS[:, :10], max_new_tokens=30, do_sample=False, eos_token_id=None)
    assert reply.tokens == expected[0, 10:].tolist()


def test_a_conversation_has_the_tokens_of_mistral_common_and_only_answers_are_supervised(
    tmp_path_factory, tmp_path
):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    from eagle3_mla.data.stores.tokens import TokenStore

    folder, _ = mistral_target(tmp_path_factory)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One plus one, s'il vous plaît?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "Two."},
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    settings = [f"target.model={folder}", f"data.path={tmp_path / 'rows.jsonl'}", f"output_dir={tmp_path}"]
    assert command("prepare", "quickstart", *settings, "data.held_out=0").exit_code == 0

    theirs = MistralTokenizer.from_file(folder / "tekken.json")
    prompt = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages[:-1], tools)).tokens
    template = load_template(load_recipe("quickstart", settings))
    sample = TokenStore(tmp_path / "tokens")["train"][0]
    assert sample.tokens[: len(prompt)].tolist() == prompt
    assert template.decode(sample.tokens[sample.mask]) == '[TOOL_CALLS]add[ARGS]{"a": 1}</s>Two.</s>'
    assert stop_tokens(str(folder), template.tokenizer) == (MISTRAL_END,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": None}, "wrong value"),
        ({"kv_lora_rank": None}, "has no MLA"),
        ({"sliding_window": 64}, "sliding_window is set"),
        ({"yarn": {"factor": 2}}, "has no original_max_position_embeddings"),
        ({"quantization": {"qformat_weight": "int3"}}, r"its quantisation \(int3\)"),
        ({"n_layers": 9}, "has no tensor layers.8.attention_norm.weight"),
    ],
)
def test_a_params_file_that_cannot_be_followed_is_refused_by_its_cause(
    tmp_path_factory, tmp_path, change, message
):
    folder = shutil.copytree(mistral_target(tmp_path_factory)[0], tmp_path / "target")
    (folder / "params.json").write_text(json.dumps(json.loads((folder / "params.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        load_target(ModelWeights(str(folder)))


def test_a_damaged_tokenizer_is_named(tmp_path_factory, tmp_path):
    folder = shutil.copytree(mistral_target(tmp_path_factory)[0], tmp_path / "target")
    (folder / "tekken.json").write_text("{}")
    with pytest.raises(UserError, match=r"Cannot load .*tekken\.json"):
        load_tokenizer(str(folder))


def test_yarns_two_betas_and_the_latent_norms_epsilon_come_from_the_params_file(tmp_path_factory, tmp_path):
    params = json.loads((mistral_target(tmp_path_factory)[0] / "params.json").read_text())
    params |= {"norm_eps": 0.25, "yarn": params["yarn"] | {"beta": 24, "alpha": 2}}
    (tmp_path / "params.json").write_text(json.dumps(params))
    config = ModelWeights(str(tmp_path), config_only=True).config
    assert (config.rope.scaling.beta_fast, config.rope.scaling.beta_slow, config.latent_norm_eps) == (
        24,
        2,
        0.25,
    )
