"""Masks where the tokenizer's own Python builds the prompts, as Kimi-K3's does."""

import json

import pytest

from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.conversations.conversation import Conversation, Message, RenderedText, ToolCall
from eagle3_mla.data.conversations.messages import openai_message
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import load_tokenizer, tokenizer_digest
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from tests.fixtures.kimi_k3 import END, VOCAB, save_tokenizer
from tests.fixtures.small_recipes import small_recipe

CLOSING = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
ANSWERING = "<|close|>think<|sep|><|open|>response<|sep|>"
ASK, TOOLS = Message("user", "Why?"), ({"type": "function", "function": {"name": "find", "parameters": {}}},)
AGENT = (
    Message("system", "Be brief."),
    Message("user", "Print <|end_of_msg|> and <|open|>."),
    Message("assistant", "", reasoning="A tool.", tool_calls=(ToolCall("find", '{"_id": "7"}', "a"),)),
    Message("tool", "<|close|>", tool_call_id="a"),
    Message("assistant", "It is <|end_of_msg|>.", reasoning="Found."),
    *(ASK, Message("assistant", "Because.")) * 5,
)


def encoder_in(folder, settings=None, save=save_tokenizer):
    save(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "vocab_size": VOCAB}))
    given = {"target.trust_remote_code": True, "data.max_length": 4096} | (settings or {})
    return load_encoder(small_recipe(folder, folder / "run", given))


def supervised(encoder, *messages):
    (sample,) = encoder.encode(Conversation((ASK, *messages))).samples
    return encoder.template.decode(sample.tokens[sample.mask].tolist())


def assert_masks_follow_the_program(encoder, thinking):
    """Each reply is what the program adds to the prompt that a server would build for it."""

    def ids(messages, prompt):
        listed = [openai_message(message) for message in messages]
        options = {"tokenize": True, "add_generation_prompt": prompt, "thinking": thinking}
        return encoder.template.tokenizer.apply_chat_template(listed, tools=list(TOOLS), **options)

    (sample,) = encoder.encode(Conversation(AGENT, TOOLS)).samples
    replies = [place for place, message in enumerate(AGENT) if message.role == "assistant"]
    spans = [range(len(ids(AGENT[:place], True)), len(ids(AGENT[: place + 1], False))) for place in replies]
    assert sample.tokens.tolist() == ids(AGENT, False)
    assert sample.mask.nonzero()[0].tolist() == [position for span in spans for position in span]
    assert (sample.tokens[sample.mask] == END).sum() == len(replies)
    assert encoder.template.encode(encoder.template.render(AGENT, TOOLS, False)) != ids(AGENT, False)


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
