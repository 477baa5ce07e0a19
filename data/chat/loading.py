"""The chat template and row encoder that a recipe asks for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.model.storage.mistral import PARAMS
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import Tokenizer, load_tokenizer
from eagle3_mla.recipe.schema import Recipe


def load_template(recipe: Recipe) -> ChatTemplate:
    tokenizer = load_tokenizer(recipe.target.model, recipe.target.trust_remote_code)
    replace_template(tokenizer, recipe.data.chat_template)
    return checked_template(tokenizer, recipe.data.template_options, "data.template_options.")


def replace_template(tokenizer: Tokenizer, jinja_file: str | None) -> None:
    if jinja_file:
        with open_text(Path(jinja_file).expanduser()) as file:
            tokenizer.chat_template = file.read()


def checked_template(tokenizer: Tokenizer, options: Mapping[str, Any] | None, setting: str) -> ChatTemplate:
    """Refuse an option that the template never reads, such as another model's name for `thinking`."""
    template = ChatTemplate(tokenizer, options)
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", str(tokenizer.chat_template), re.DOTALL))
    names = set(re.findall(r"\w+", code))
    for option in template.options:
        if option not in names:
            related = sorted(name for name in names if option in name or (name in option and len(name) > 5))
            hint = f" It has: {', '.join(related)}." if related else did_you_mean(option, names)
            raise UserError(f"{setting}{option} is no variable of the chat template.{hint}")
    return template


def load_encoder(recipe: Recipe) -> RowEncoder:
    template = load_template(recipe)
    files = ModelFiles(recipe.target.model)
    config = files.optional_json("config.json") or files.optional_json(PARAMS)
    vocab_size = (config.get("text_config") or config).get("vocab_size") or len(template.tokenizer)
    return RowEncoder(template, recipe.data, vocab_size)
