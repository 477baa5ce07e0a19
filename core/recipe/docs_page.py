"""The recipe reference, written from the schema: `make docs`."""

import json
import typing
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from eagle3_mla.recipe.loading import sections_in
from eagle3_mla.recipe.schema import Recipe

_INTRODUCTION = """\
# Recipes

A recipe is a YAML file, or the name of a shipped one such as `quickstart`. It states only what the target's
config cannot: the head's dimensions, RoPE and aux layers follow from `target.model`.

```yaml
output_dir: runs/my-head
target:
  model: deepseek-ai/DeepSeek-V2-Lite-Chat
data:
  path: conversations.jsonl
```

Any key can be replaced on the command line, as in `train.steps=100` or `'draft.aux_layers=[2, 13, 24]'`.
`null` unsets one, which then has the default below. Giving another `draft.kind` there also unsets the file's
keys that this kind does not take. An unknown key is an error that suggests the nearest. Relative paths start
at the folder in which the command runs. A recipe may have 100,000 bytes, 32 levels of nesting and, with its
aliases written out, 100,000 values.

<!-- Written by `make docs` from the docstrings in core/recipe/. -->
"""


def reference() -> str:
    return _INTRODUCTION + "".join(f"{line}\n" for line in _section(Recipe, ""))


def _section(section: type[BaseModel], prefix: str) -> Iterator[str]:
    yield from ("", f"## `{prefix[:-1]}`" if prefix else "## Top level", "")
    yield from ("| Key | Default | Meaning |", "|---|---|---|")
    inner = []
    for name, field in section.model_fields.items():
        sections = list(sections_in(field.annotation))
        inner += [
            (found, f"{prefix}{name}{'' if found is field.annotation else '[]'}.") for found in sections
        ]
        if field.annotation not in sections:
            yield f"| `{name}` | {_default(field)} | {_meaning(name, field)} |"
    for found, inner_prefix in inner:
        yield from _section(found, inner_prefix)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory_takes_validated_data:  # it depends on other keys, as the key's entry says
        return ""
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, (), {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(name: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"The recipe key {name} has no docstring.")
    text = " ".join(field.description.split()).replace("|", r"\|")
    choices = [f"`{choice}`" for choice in _choices(field.annotation)]
    return text if all(choice in text for choice in choices) else f"{text} Choices: {', '.join(choices)}."


def _choices(annotation: Any) -> Iterator[Any]:
    for argument in typing.get_args(annotation):
        yield from [argument] if typing.get_origin(annotation) is Literal else _choices(argument)


if __name__ == "__main__":
    print(reference(), end="")
