"""The chat template and row encoder that a recipe asks for."""

import re
from pathlib import Path

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.rows.opening import open_text
from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.model.files import ModelFiles
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.recipe.schema import Recipe


def load_template(recipe: Recipe) -> ChatTemplate:
    tokenizer = load_tokenizer(recipe.target.model, recipe.target.trust_remote_code)
    if recipe.data.chat_template:
        with open_text(Path(recipe.data.chat_template).expanduser()) as file:
            tokenizer.chat_template = file.read()
    template = ChatTemplate(tokenizer, recipe.data.template_options)
    # A template ignores a switch under another model's name, and the data would be in the wrong mode.
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", str(tokenizer.chat_template), re.DOTALL))
    names = set(re.findall(r"\w+", code))
    for option in template.options:
        if option not in names:
            related = sorted(name for name in names if option in name or (name in option and len(name) > 5))
            hint = f" It has: {', '.join(related)}." if related else did_you_mean(option, names)
            raise UserError(f"data.template_options.{option} is no variable of the chat template.{hint}")
    return template


def load_encoder(recipe: Recipe) -> RowEncoder:
    template = load_template(recipe)
    config = ModelFiles(recipe.target.model).optional_json("config.json")
    vocab_size = (config.get("text_config") or config).get("vocab_size") or len(template.tokenizer)
    return RowEncoder(template, recipe.data, vocab_size)
