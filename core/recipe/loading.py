"""Finding a recipe, applying overrides, and saying what is wrong with it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib.resources import files
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.recipe.draft import DraftSettings, KindName, applies_to_kind
from eagle3_mla.recipe.schema import Recipe

MAX_BYTES = 100_000
MAX_NESTING = 32
MAX_VALUES = 100_000  # in a recipe, with its aliases written out


def shipped_folder() -> Path:
    """Return the folder of the recipes and samples that come with the package."""
    return Path(str(files("eagle3_mla.recipes")))


@dataclass(frozen=True)
class Defaults:
    """What a release supplies for the keys that a user does not give. Both mappings have dotted keys."""

    schema: Mapping[str, Any]
    shipped: Mapping[str, Any]  # a shipped recipe's settings, and none for a user's own file

    @property
    def values(self) -> dict[str, Any]:
        return {**self.schema, **self.shipped}


@dataclass(frozen=True)
class RecipeSource:
    """A recipe as a command names it, before any default is applied."""

    name: str  # for messages
    settings: Mapping[str, Any]  # the file's, by dotted key
    shipped_name: str | None = None
    overrides: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def read(cls, recipe: str | Path, overrides: Sequence[str] = ()) -> "RecipeSource":
        path = _find(str(recipe))
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
        settings = _parse(content, str(path))
        if not isinstance(settings, dict):
            raise UserError(f"The recipe {path} must be a mapping of keys such as output_dir and target.")
        # A checkout's recipes/NAME.yaml is the shipped recipe too, wherever the package is installed.
        shipped = shipped_folder() / path.name
        is_shipped = path.resolve().parent.name == "recipes" and shipped.is_file()
        name = path.stem if is_shipped and shipped.read_bytes() == content else None
        return cls(str(recipe), flatten(settings), name, tuple(map(_parse_override, overrides)))

    @property
    def current_defaults(self) -> Defaults:
        return Defaults(schema_defaults(), self.settings if self.shipped_name else {})

    @property
    def given(self) -> dict[str, Any]:
        """The user's own settings, by dotted key: the overrides, and a file that is not a shipped one."""
        return self._merged({})

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, which is known before the other keys are validated."""
        folder = self._merged(self.settings).get("output_dir")
        return Path(str(folder)).expanduser() if isinstance(folder, str | int | float | Path) else None

    def with_overrides(self, changes: Mapping[str, Any]) -> "RecipeSource":
        return replace(self, overrides=(*self.overrides, *changes.items()))

    def resolve(self, defaults: Defaults) -> Recipe:
        """Validate the recipe, with `defaults` for the keys that the user did not give."""
        settings = self._merged(defaults.shipped)
        current = schema_defaults()
        earlier = {
            key: value
            for key, value in defaults.schema.items()
            if key not in settings and current.get(key, value) != value
        }
        try:
            recipe = Recipe.model_validate(_nested(deepcopy(settings | earlier)))
        except ValidationError as error:
            raise UserError(f"Recipe {self.name}: {' '.join(_explain(error))}") from error
        for key in earlier:  # a default of any release does not count as set
            *sections, name = key.split(".")
            reduce(getattr, sections, recipe).model_fields_set.discard(name)
        recipe._loaded = _Provenance(self, defaults)
        return recipe

    def _merged(self, shipped: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the overrides to the user's file, or else to `shipped`, and leave out what is unset."""
        file = dict(shipped if self.shipped_name else self.settings)
        kind: Any = dict(self.overrides).get("draft.kind")
        if kind in get_args(KindName) and kind != file.get("draft.kind", DraftSettings().kind):
            file = {key: value for key, value in file.items() if applies_to_kind(key, value, kind)}
        settings = _nested(deepcopy(file))
        for key, value in self.overrides:
            _assign(settings, key, deepcopy(value))
        return flatten(_without_nulls(settings, Recipe))


@dataclass(frozen=True)
class _Provenance:
    """What a recipe was resolved from. It takes no part in comparing two recipes."""

    source: RecipeSource = field(compare=False)
    defaults: Defaults = field(compare=False)


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a YAML file, or the shipped recipe of that name, and apply `key=value` overrides.

    The defaults are this release's. The commands load through `cli.pipeline.run_defaults`.
    """
    source = RecipeSource.read(recipe, overrides)
    return source.resolve(source.current_defaults)


def source_of(recipe: Recipe) -> tuple[RecipeSource, Defaults]:
    """Return the source and the defaults that resolve to `recipe`, even if a program built or copied it."""
    if (loaded := recipe._loaded) is None:
        source = RecipeSource("in Python", flatten(recipe.model_dump(exclude_unset=True)))
        return source, source.current_defaults
    original = flatten(loaded.source.resolve(loaded.defaults).model_dump())
    whole = flatten(recipe.model_dump())
    as_set = flatten(recipe.model_dump(exclude_unset=True))  # a source inherits the keys that it leaves unset
    changes = {key: as_set.get(key, value) for key, value in whole.items() if value != original[key]}
    return loaded.source.with_overrides(changes), loaded.defaults


def value_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> dict[str, FieldInfo]:
    """Return the field of each dotted key that holds a value, and not a section."""
    fields: dict[str, FieldInfo] = {}
    for name, declared in section.model_fields.items():
        inner = _inner_section(section, name)
        fields |= value_keys(inner, f"{prefix}{name}.") if inner else {prefix + name: declared}
    return fields


def schema_defaults() -> dict[str, Any]:
    """Return the default of each dotted key as JSON holds it, unless it follows from another key."""
    return {
        key: to_jsonable_python(declared.default)
        for key, declared in value_keys().items()
        if not (declared.is_required() or declared.default_factory)
    }


def flatten(
    settings: Mapping[Any, Any], section: type[BaseModel] = Recipe, prefix: str = ""
) -> dict[str, Any]:
    """Return nested settings by dotted key. A key's own mapping, such as `template_options`, stays whole."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if "." in str(name):
            raise UserError(f"{prefix}{name} is not a recipe key. In YAML, a key goes under its section.")
        if (inner := _inner_section(section, name)) and isinstance(value, dict) and value:
            flat |= flatten(value, inner, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in flat.items():
        _assign(settings, key, value)
    return settings


def _inner_section(section: type[BaseModel], name: str) -> type[BaseModel] | None:
    kind = section.model_fields[name].annotation if name in section.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key, sections included."""
    for name, declared in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(declared.annotation):
            yield from recipe_keys(inner, f"{prefix}{name}.")


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _without_nulls(settings: Mapping[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """Leave out the keys and sections that `null` unsets. A key that can hold null keeps it."""
    kept = {}
    for name, value in settings.items():
        declared = section.model_fields.get(name)
        if (inner := _inner_section(section, name)) and isinstance(value, dict):
            kept[name] = _without_nulls(value, inner)
        elif value is not None or not declared or NoneType in get_args(declared.annotation):
            kept[name] = value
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
    """A YAML loader that refuses a repeated key, which plain YAML overwrites, and aliases that explode."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise yaml.YAMLError(f"it is nested more than {MAX_NESTING} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [node]
        count = 0
        while waiting:
            if isinstance(inner := waiting.pop(), yaml.CollectionNode):
                is_mapping = isinstance(inner, yaml.MappingNode)
                waiting += [part for pair in inner.value for part in pair] if is_mapping else inner.value
                count += len(inner.value)
            if count > MAX_VALUES:
                raise yaml.YAMLError(f"with its aliases written out, it has over {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """Parse an integer, but leave 010 and 1:30 as text until the schema gives them a type.

        YAML 1.1 would read them as 8 and 90.
        """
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
    if len(text) > MAX_BYTES:
        raise UserError(f"{where[:200]} is longer than the {MAX_BYTES:,} bytes that a recipe may have.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}.") from error


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UserError(f"The override {override!r} must be written key=value, as in train.steps=100.")
    # A plain value stays text until the schema gives it a type: a path such as runs/#1 or 010 is not YAML.
    structured = text.startswith(("[", "{", '"', "'")) or text in ("null", "~", "")
    return key, _parse(text, f"The override {override!r}") if structured else text


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        if not isinstance(settings[parent], dict):
            raise UserError(f"Cannot set {key}: {parent} is a value, not a section.")
        settings = settings[parent]
    settings[name] = value


def _explain(error: ValidationError) -> list[str]:
    keys = set(recipe_keys())
    unknown = []
    faults = dict[str, list[str]]()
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
