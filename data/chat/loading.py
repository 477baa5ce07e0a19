"""The chat template and row encoder that a recipe asks for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.images import TargetImages
from eagle3_mla.data.chat.modes import names_in
from eagle3_mla.data.chat.replies import ANSWER, QUESTION
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.images.folder import ImageFolder
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.model.storage.mistral import PARAMS
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import Tokenizer, has_chat_program, load_tokenizer
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.schema import Recipe


def load_template(recipe: Recipe) -> ChatTemplate:
    target = TargetSpec.of_recipe(recipe)
    tokenizer = load_tokenizer(target.source, recipe.target.trust_remote_code)
    replace_template(tokenizer, recipe.data.chat_template)
    keep = recipe.data.images == "keep"
    images = TargetImages(ModelFiles(target.source), target.image_options, tokenizer, keep)
    return validated_template(tokenizer, recipe.data.template_options, "data.template_options.", images)


def image_reader(encoder: RowEncoder, settings: DataSettings, folder: Path) -> ImageReader:
    """Return the reader of a recipe's images, which stores them in `folder`."""
    assert encoder.template.images
    return ImageReader(
        encoder.template.images, ImageFolder(folder), settings.image_folders, settings.image_hosts
    )


def replace_template(tokenizer: Tokenizer, jinja_file: str | None) -> None:
    if jinja_file and has_chat_program(tokenizer):
        raise UserError(
            f"The tokenizer of {tokenizer.name_or_path} builds prompts in Python, and reads no Jinja "
            f"template. Leave out {jinja_file}."
        )
    if jinja_file:
        with open_text(Path(jinja_file).expanduser()) as file:
            tokenizer.chat_template = file.read()


def validated_template(
    tokenizer: Tokenizer, options: Mapping[str, Any] | None, setting: str, images: TargetImages | None = None
) -> ChatTemplate:
    """Refuse an option that the template never reads, such as another model's name for `thinking`."""
    template = ChatTemplate(tokenizer, options, images)
    names = names_in(template)
    for option in template.options:
        if option not in names:
            related = sorted(name for name in names if option in name or (name in option and len(name) > 5))
            hint = f" It has: {', '.join(related)}." if related else did_you_mean(option, names)
            raise UserError(f"{setting}{option} is no variable of the chat template.{hint}")
    return template


def load_encoder(recipe: Recipe) -> RowEncoder:
    template = load_template(recipe)
    files = ModelFiles(TargetSpec.of_recipe(recipe).source)
    config = files.optional_json("config.json") or files.optional_json(PARAMS)
    vocab_size = (config.get("text_config") or config).get("vocab_size") or len(template.tokenizer)
    encoder = RowEncoder(template, recipe.data, vocab_size)
    _try_conversation(encoder, files.name)
    return encoder


def _try_conversation(encoder: RowEncoder, target: str) -> None:
    """Encode a test conversation, to find a tokenizer that does not fit its model before any download."""
    template = encoder.template
    writer = encoder.writer
    try:
        text, prompt = template.prompt([QUESTION], (), None)
        reply = writer.ids(ANSWER, text, None)
        template.decode(reply)
    except Exception as error:  # the tokenizer may be the model's own code
        detail = error.detail if isinstance(error, BadRow) else f"{type(error).__name__}: {error}"
        raise UserError(f"The tokenizer of {target} fails on a test conversation: {detail}.") from error
    if not (prompt and reply) or max(*prompt, *reply) >= encoder.vocab_size:
        raise UserError(
            f"The tokenizer of {target} does not fit its config: a test conversation has the ids up to "
            f"{max([0, *prompt, *reply]):,}, and the model has {encoder.vocab_size:,} tokens."
        )
