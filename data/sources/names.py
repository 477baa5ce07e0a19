"""Short names for a recipe's sources, under which their results are reported and published."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from eagle3_mla.recipe.data import Source

SELF_PROMPTS = "self_prompts"
_SUFFIXES = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|feather|gz|bz2|xz|zstd?|zip))+$", re.I)


def source_names(sources: Sequence[Source]) -> list[str]:
    """Return each source's given name, or else the last part of its path.

    Names that collide get their data set's configuration and split, or else their folder, or else a number.
    """
    choices = [[source.name] * 3 if source.name else _choices(source) for source in sources]
    names: list[str] = []
    for index, own in enumerate(choices):
        others = [*choices[:index], *choices[index + 1 :]]
        distinct = (name for level, name in enumerate(own) if all(name != other[level] for other in others))
        stem = sources[index].name or next(distinct, own[0])
        name = stem
        taken = {SELF_PROMPTS, *names, *(source.name for source in sources)}
        number = 1
        while not sources[index].name and name in taken:
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names


def _choices(source: Source) -> list[str]:
    """Return candidate names, from the shortest name to the most telling.

    A part of a glob that is only a pattern names nothing.
    """
    path = PurePath(_SUFFIXES.sub("", source.path.removeprefix("builtin:")))
    parts = [re.sub(r"\[.*?\]|[*?]", "", part).strip("-_.~/ ") for part in path.parts]
    parts = [part for part in parts if part] or ["data"]
    return [parts[-1], "/".join(filter(None, (parts[-1], source.config, source.split))), "/".join(parts[-2:])]
