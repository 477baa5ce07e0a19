"""The target's tokenizer and the tokens that end its replies."""

from typing import Any

from eagle3_mla.errors import UserError, install_hint
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage import deepseek_v32_template as deepseek_v32
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.config_json import config_json, refuse_untrainable
from eagle3_mla.model.storage.model_files import ModelFiles

Tokenizer = Any  # one of transformers' tokenizer classes, or a model's own
# Offline, transformers takes these for absent if they are not cached, and then encodes in another way.
_OPTIONAL_FILES = ("chat_template.jinja", "tokenizer.json", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Tokenizer:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    files = ModelFiles(model)
    if files.find(mistral.TEKKEN) and config_json(files).get("model_type") == mistral.TYPE:
        return _load_tekken(files)
    files.require("tokenizer_config.json")
    for file in _OPTIONAL_FILES:
        files.find(file)
    if has_own_tokenizer_code(files) and not trust_remote_code:
        raise UserError(
            f"The tokenizer of {model} is Python code shipped with the model. If you trust it, set "
            "target.trust_remote_code=true in a recipe, or pass --trust-remote-code."
        )
    if trust_remote_code:
        _restore_moved_function()
    config = files.optional_json("config.json")
    refuse_untrainable(config, files.name)  # transformers builds lists as long as the sizes in it
    model_type = config.get("model_type")
    # transformers fails on the RoPE settings of a model_type that it does not know, such as Kimi-K2's.
    options: dict[str, Any] = {} if str(model_type) in CONFIG_MAPPING else {"config": PreTrainedConfig()}
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder or files.name,
            revision=files.revision,
            trust_remote_code=trust_remote_code,
            **options,
        )
    except Exception as error:  # a model's own code can fail in any way
        reason = " ".join(str(error).split())
        hint = f" {install_hint('kimi')}" if "tiktoken" in str(error) else ""
        raise UserError(f"Cannot load the tokenizer of {files.name}: {reason}{hint}") from error
    if not tokenizer.chat_template and model_type == "deepseek_v32":
        tokenizer.chat_template = deepseek_v32.chat_template(files)
    if model_type == "idefics3":  # the engines take its processor's template
        processor_template = files.optional_json("chat_template.json").get("chat_template")
        tokenizer.chat_template = processor_template or tokenizer.chat_template
    return tokenizer


def _restore_moved_function() -> None:
    """Restore a function that transformers has moved.

    Older Kimi and Moonlight tokenizers import `bytes_to_unicode` from where transformers 4 had it.
    """
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.gpt2 import tokenization_gpt2

    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)


def has_chat_program(tokenizer: Tokenizer) -> bool:
    """Return whether Python code of the tokenizer's own builds prompts, with no Jinja template.

    Kimi-K3's does.
    """
    method = getattr(type(tokenizer), "apply_chat_template", None)
    return bool(method) and not method.__module__.startswith("transformers.") and not tokenizer.chat_template


def has_own_tokenizer_code(files: ModelFiles) -> bool:
    return "auto_map" in files.optional_json("tokenizer_config.json") and not files.find("tokenizer.json")


def _load_tekken(files: ModelFiles) -> Tokenizer:
    """Load Mistral's tokenizer with the template of mistral-common, which the engines use too."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    try:
        from mistral_common.integrations.chat_templates import chat_templates
    except ImportError as error:
        raise UserError(
            f"The tokenizer of {files.name} needs a recent mistral-common. {install_hint('mistral')}"
        ) from error
    path = files.require(mistral.TEKKEN)
    try:
        return convert_tekken_tokenizer(str(path), chat_templates.convert_tokenizer_to_chat_template(path))
    except Exception as error:  # mistral-common has errors of its own, and asserts
        raise UserError(f"Cannot load {path}: {type(error).__name__} {str(error)[:200]!r}.") from error


def stop_tokens(model: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return every id that ends a reply, from the generation config, the config and the tokenizer."""
    files = ModelFiles(model)
    config = files.optional_json("config.json")
    sources = (files.optional_json("generation_config.json"), config, config.get("text_config") or {})
    found = [*(source.get("eos_token_id") for source in sources), tokenizer.eos_token_id]
    ids = [token for entry in found for token in (entry if isinstance(entry, list) else [entry])]
    return tuple(dict.fromkeys(token for token in ids if token is not None))


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Return a digest that is equal for two tokenizers when an id means the same to both."""
    return fingerprint(sorted(tokenizer.get_vocab().items()))


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Return a digest of everything that decides the tokens of a conversation, the chat template included."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [getattr(tokenizer, "pat_str", ""), vocabulary_digest(tokenizer)]
    template = _program_output(tokenizer) if has_chat_program(tokenizer) else tokenizer.chat_template
    return fingerprint([rules, template, str(tokenizer.special_tokens_map)])


def _program_output(tokenizer: Tokenizer) -> str:
    """Return what a chat program makes of every kind of message, which identifies it."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, "b"]}'}}
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "u"},
        {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [call]},
        {"role": "tool", "content": "t", "tool_call_id": "1"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    return str(
        tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
    )
