"""Finding a recipe, applying overrides, and saying what is wrong with it."""

import re
import typing
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.recipe.schema import Recipe

MOST_BYTES, MOST_NESTING = 100_000, 32
MOST_VALUES = 100_000  # in a recipe, with its aliases written out


def shipped_folder() -> Path:
    """The folder of the recipes and samples that come with the package."""
    return Path(str(files("eagle3_mla.recipes")))


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a YAML file, or the shipped recipe of that name, and apply `key=value` overrides."""
    path = _find(str(recipe))
    try:
        with path.open("rb") as file:
            settings = _parse(file.read(MOST_BYTES + 1), str(path))
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    if not isinstance(settings, dict):
        raise UserError(f"The recipe {path} must be a mapping of keys such as output_dir and target.")
    for override in overrides:
        _apply(settings, override)
    try:
        return Recipe.model_validate(_without_empty_sections(settings, Recipe))
    except ValidationError as error:
        raise UserError(f"Recipe {recipe}: {' '.join(_explain(error))}") from error


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    """Every dotted key, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            yield from recipe_keys(inner, f"{prefix}{name}.")


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def _without_empty_sections(settings: dict[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """A section or a mapping whose keys are all commented out reads as null, and means its defaults."""
    kept = {}
    for key, value in settings.items():
        kind = section.model_fields[key].annotation if key in section.model_fields else None
        is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
        if is_section and isinstance(value, dict):
            kept[key] = _without_empty_sections(value, next(sections_in(kind)))
        elif value is not None or not (is_section or typing.get_origin(kind) is dict):
            kept[key] = value
    return kept


def _find(recipe: str) -> Path:
    shipped = {path.stem: path for path in shipped_folder().glob("*.yaml")}
    path = Path(recipe).expanduser()
    if path.is_file():
        return path
    if recipe in shipped:
        return shipped[recipe]
    raise UserError(
        f"There is no recipe {recipe}.{did_you_mean(recipe, shipped)} Give a YAML file or one of: "
        f"{', '.join(sorted(shipped))}."
    )


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where plain YAML keeps the last in silence, and aliases that explode."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MOST_NESTING:
            raise yaml.YAMLError(f"it is nested more than {MOST_NESTING} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, count = [node], 0
        while waiting:
            if isinstance(inner := waiting.pop(), yaml.CollectionNode):
                is_mapping = isinstance(inner, yaml.MappingNode)
                waiting += [part for pair in inner.value for part in pair] if is_mapping else inner.value
                count += len(inner.value)
            if count > MOST_VALUES:
                raise yaml.YAMLError(f"with its aliases written out, it has over {MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads 010 as 8 and 1:30 as 90. They stay text until the schema gives them a type."""
        return node.value if re.match(r"[-+]?0\d|.*:", node.value) else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


def _parse(text: str | bytes, where: str) -> Any:
    if len(text) > MOST_BYTES:
        raise UserError(f"{where[:200]} is longer than the {MOST_BYTES:,} bytes that a recipe may have.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}.") from error


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UserError(f"The override {override!r} must be written key=value, as in train.steps=100.")
    *parents, name = key.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        if not isinstance(settings[parent], dict):
            raise UserError(f"Cannot set {key}: {parent} is a value, not a section.")
        settings = settings[parent]
    # A plain value stays text until the schema gives it a type: a path such as runs/#1 or 010 is not YAML.
    structured = text.startswith(("[", "{", '"', "'")) or text in ("null", "~", "")
    settings[name] = _parse(text, f"The override {override!r}") if structured else text


def _explain(error: ValidationError) -> list[str]:
    keys = set(recipe_keys())
    unknown, faults = [], dict[str, list[str]]()
    values = {}
    for fault in error.errors():
        names = [str(part) for part in fault["loc"]]
        key = ""
        for name in names:  # skips list indices and the names that pydantic gives to a union's members
            key = longer if (longer := f"{key}.{name}".lstrip(".")) in keys else key
        if fault["type"] == "extra_forbidden":
            key = f"{key}.{names[-1]}".lstrip(".")
            elsewhere = sorted(known for known in keys if known.endswith(f".{names[-1]}"))
            hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, keys)
            unknown.append(f"{key} is not a recipe key.{hint}")
        elif fault["type"] == "missing":
            faults.setdefault(key, []).append("must be given")
        elif fault["type"] != "default_factory_not_called":  # which only follows from another key's fault
            words = "must be a section of keys" if fault["type"] == "model_type" else fault["msg"]
            faults.setdefault(key, []).append(words.removeprefix("Value error, ").removeprefix("Input "))
            if not isinstance(fault["input"], dict):
                values[key] = f" is {fault['input']!r}, but"
    return unknown or [
        f"{key}{values.get(key, ':')} {', or '.join(dict.fromkeys(words))}.".lstrip(": ")
        for key, words in faults.items()
    ]
