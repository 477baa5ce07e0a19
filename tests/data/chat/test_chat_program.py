"""Masks where the tokenizer's own Python builds the prompts, as Kimi-K3's does."""

import json

import pytest

from eagle3_mla.data.conversations.conversation import Conversation, Message, RenderedText
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import load_tokenizer, tokenizer_digest
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from tests.fixtures.kimi_k3 import END, save_tokenizer
from tests.fixtures.program_masks import ASK, assert_masks_follow_the_program, encoder_in

CLOSING = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
ANSWERING = "<|close|>think<|sep|><|open|>response<|sep|>"


def supervised(encoder, *messages):
    (sample,) = encoder.encode(Conversation((ASK, *messages))).samples
    return encoder.template.decode(sample.tokens[sample.mask].tolist())


@pytest.mark.parametrize("thinking", [True, False])
def test_tokens_and_masks_are_the_programs_own(tmp_path, thinking):
    assert_masks_follow_the_program(
        encoder_in(tmp_path, {"data.template_options.thinking": thinking}), thinking
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Message("assistant", "A", reasoning="R"), f"R{ANSWERING}A{CLOSING}"),
        (Message("assistant", "A"), f"{ANSWERING}A{CLOSING}"),
        (Message("assistant", "Half", reasoning="R", cut_off=True), f"R{ANSWERING}Half"),
        (Message("assistant", "", reasoning="Half", cut_off=True), "Half"),
        (Message("assistant", "Half", cut_off=True), "Half"),
    ],
)
def test_a_reply_ends_where_the_model_stopped(tmp_path, reply, expected):
    assert supervised(encoder_in(tmp_path, {"data.template_options.thinking": True}), reply) == expected


def test_without_thinking_reasoning_is_left_out(tmp_path):
    encoder = encoder_in(tmp_path, {"data.template_options.thinking": False})
    assert supervised(encoder, Message("assistant", "A", reasoning="R")) == f"A{CLOSING}"
    assert supervised(encoder, Message("assistant", "Half", cut_off=True)) == "Half"


def test_text_that_is_already_rendered_gets_the_same_mask(tmp_path):
    encoder, messages = encoder_in(tmp_path), (ASK, Message("assistant", "A", reasoning="R")) * 2
    (rendered,) = encoder.encode(RenderedText(encoder.template.render(messages, prompt=False))).samples
    (structured,) = encoder.encode(Conversation(messages)).samples
    assert (rendered.tokens.tolist(), rendered.mask.tolist()) == (
        structured.tokens.tolist(),
        structured.mask.tolist(),
    )


def test_settings_that_the_program_would_ignore_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"enable_thinking is no variable .* It has: thinking"):
        encoder_in(tmp_path, {"data.template_options.enable_thinking": False})
    with pytest.raises(UserError, match="reads no Jinja"):
        encoder_in(tmp_path, {"data.chat_template": "mine.jinja"})


def test_an_edited_program_is_another_tokenizer(tmp_path):
    before, module = tokenizer_digest(encoder_in(tmp_path).template.tokenizer), tmp_path / "chat_program.py"
    module.write_text(module.read_text().replace('"response"', '"reply"'))
    assert tokenizer_digest(load_tokenizer(str(tmp_path), True)) != before


def test_code_that_imports_a_function_from_its_place_in_transformers_4_loads(tmp_path):
    save_tokenizer(tmp_path)
    module = tmp_path / "chat_program.py"
    old_import = "from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode\n"
    module.write_text(f"{module.read_text()}\n{old_import}assert bytes_to_unicode()[32] == chr(288)\n")
    assert load_tokenizer(str(tmp_path), True).encode("<|end_of_msg|>") == [END]


def test_an_evaluation_decodes_earlier_answers_with_a_tokenizer_that_takes_no_options(tmp_path):
    template, prompts = encoder_in(tmp_path).template, tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"turns": ["One?", "Two?"]}))
    workload = Workload.with_template(template, (END,), 4096, WorkloadSettings(str(prompts)))
    assert f"Yes{CLOSING}" in template.decode(workload.prompt(0, [[*b"Yes", END]]))
