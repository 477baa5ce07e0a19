"""Tokenizers shipped the way Kimi and DeepSeek ship theirs."""

import json

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import load_tokenizer
from tests.fixtures.chats import SMALL_TEMPLATES, TOOLS, TWO_TURNS, recipe_for, write_rows
from tests.fixtures.stages import prepare

PYTHON_TOKENIZER = """
import tiktoken
from transformers import PreTrainedTokenizer

MARKERS = {marker: 256 + index for index, marker in enumerate(["<e>", "<s>", "<u>", "<a>", "<m>"])}


class Bytes(PreTrainedTokenizer):
    vocab_size = 261

    def __init__(self, **settings):
        ranks = {bytes([byte]): byte for byte in range(256)}
        self.model = tiktoken.Encoding("b", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens=MARKERS)
        super().__init__(**settings)

    def get_vocab(self):
        return {chr(byte): byte for byte in range(256)} | MARKERS

    def _convert_token_to_id(self, token):
        return self.get_vocab()[token]

    def encode(self, text):
        return self.model.encode(text, allowed_special="all")

    def decode(self, ids):
        return self.model.decode(ids)

    def apply_chat_template(self, messages, tools=None, **options):
        return super().apply_chat_template(messages, tools=tools and [{"typed": len(tools)}], **options)
"""


def test_a_python_tokenizer_runs_only_when_trusted_and_writes_its_own_tool_list(tmp_path, monkeypatch):
    pytest.importorskip("tiktoken")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "byte_tokenizer.py").write_text(PYTHON_TOKENIZER)
    settings = {
        "auto_map": {"AutoTokenizer": ["byte_tokenizer.Bytes", None]},
        "eos_token": "<e>",
        "chat_template": SMALL_TEMPLATES["plain"],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "vocab_size": 272}))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": TWO_TURNS, "tools": TOOLS}])
    recipe = recipe_for(tmp_path, tmp_path, path=rows, held_out=0)
    with pytest.raises(UserError, match="trust_remote_code"):
        prepare(recipe)

    recipe = recipe.model_copy(
        update={"target": recipe.target.model_copy(update={"trust_remote_code": True})}
    )
    [sample] = prepare(recipe)["train"]
    assert sample.tokens[sample.mask].tolist() == [*b"A1", 256, *b"A2", 256]
    assert load_template(recipe).decode(sample.tokens.tolist()).startswith('<s>tools<m>[{"typed": 1}]<e>')


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "deepseek_v32"])
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path, model_type):
    tiny_tokenizer().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert load_tokenizer(str(tmp_path)).encode("a b 你") == tiny_tokenizer().encode("a b 你")
