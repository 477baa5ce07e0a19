"""The acceptance lengths that others have published for a target."""

import re
from dataclasses import dataclass
from importlib.resources import files

import yaml

from eagle3_mla.model.target.config import TargetConfig


@dataclass(frozen=True)
class PublishedHead:
    target: str
    head: str
    drafts: int
    lengths: dict[str, float]  # by task
    source: str


def published_heads(name: str, config: TargetConfig) -> list[PublishedHead]:
    """Return the heads for the target of this Hub name or folder, or else those for targets of its sizes."""
    entries = yaml.safe_load(files(__package__).joinpath("published_heads.yaml").read_bytes())
    sizes = [config.layers, config.hidden_size, config.experts.routed if config.experts else 0]
    alike = [entry for entry in entries if entry["sizes"] == sizes]
    last_part = name.rstrip("/").rpartition("/")[2].lower()
    named = [entry for entry in alike if re.fullmatch(entry["name"], last_part)]
    return [PublishedHead(entry["target"], **head) for entry in named or alike for head in entry["heads"]]
