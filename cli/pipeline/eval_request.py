"""What an evaluation is asked to measure. `eval-accept`, `compare` and the Python interface all fill it.

Nothing here imports torch, so that a mistake is named at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from eagle3_mla.atomic import write_text
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import Parallelism
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.model.vision.image_training import recorded_image_training
from eagle3_mla.recipe.data import Host
from eagle3_mla.recipe.run_record import find_origin, head_in
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.recipe.section import KernelSetting
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.revision import split_revision
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

Name = str | Path

_SHAPE = ("depth", "topk", "tree_tokens", "verify_drafts")
_INDEX_CACHE = ("index_topk_freq", "index_topk_pattern")
_DECODER = ("eager", "compile", *_INDEX_CACHE)
_NOT_FOR_A_SERVER = (
    "heads",
    "features",
    "dtype",
    "devices",
    "kernels",
    "tune",
    "sample_drafts",
    "image_input",
)
_IMAGE_FILES = ("image_options", "image_folders", "image_hosts")
_QUESTIONS = ("prompts", "turns", "max_new_tokens", "timed", "template_options", "chat_template")
_MINIMUMS = {"limit": 1, "turns": 1, "max_new_tokens": 1, "context": 1, "index_topk_freq": 1, "timed": 0}


@dataclass(frozen=True)
class EvalRequest:
    """The options of `eval-accept`. Options that contradict each other, or would be ignored, are refused."""

    heads: Sequence[Name] = ()
    target: Name | None = None
    index_topk_freq: int | None = None
    index_topk_pattern: str | None = None

    prompts: Name | None = None
    limit: int | None = None
    turns: int | None = None
    max_new_tokens: int | None = None
    chat_template: str | None = None
    template_options: Mapping[str, Any] | None = None
    trust_remote_code: bool = False

    image_input: ImageInput | None = None
    image_options: Mapping[str, Any] | None = None
    image_folders: Sequence[Name] = ()
    image_hosts: Sequence[str] = ()

    depth: int | None = None
    topk: int = 1
    tree_tokens: int | None = None
    verify_drafts: float | None = None
    tune: bool = False

    temperature: float | None = None
    top_p: float = 1.0
    target_top_k: int = 0
    seed: int = 0
    sample_drafts: bool = False

    batch_size: int | str | Sequence[int] | None = None
    timed: int | None = None
    dtype: str = "auto"
    devices: str | None = None
    eager: bool = False
    compile: bool = False
    kernels: KernelSetting = "auto"

    features: Name | Sequence[Name] = ()
    hardware: str | None = None
    parallelism: Parallelism | None = None
    context: int | None = None

    server: str | None = None
    baseline_server: str | None = None

    json_file: Name | None = None
    html_file: Name | None = None

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()
        names = self.head_names
        if len({Path(name).expanduser().resolve() for name in names}) < len(names):
            raise UserError("The same head is named twice.")
        check_files(self.prompts, [Path(file) for file in (self.json_file, self.html_file) if file])

    @property
    def head_names(self) -> list[str]:
        """The folder or Hub name of each head. A run stands for its head."""
        return [head_in(head) for head in self.heads]

    @property
    def target_temperature(self) -> float:
        """The temperature to measure at. By default it is the run's with `features`, and otherwise 0."""
        if self.temperature is not None:
            return self.temperature
        return recorded_temperature(self.heads, self.features) if self.features else 0.0

    def target_spec(self) -> TargetSpec:
        """Return the target as the last head that has a run was trained with it. Given options win."""
        if self.server:
            return TargetSpec(str(self.target), image_options=self.image_options or {})
        names = self.head_names
        known = {name: origin.target for name in names if (origin := find_origin(name))}
        if not self.target and len({split_revision(source)[0] for source in known.values()}) != 1:
            listed = "; ".join(f"{name} is for {model}" for name, model in known.items())
            raise UserError(f"Pass --target: {listed or 'no head here comes from a run that names it'}.")
        spec = TargetSpec.of_head(next(reversed(known), names[-1]), self.target)
        index_cache = {option: getattr(self, option) for option in self._given(_INDEX_CACHE)}
        image_options = self.image_options
        if image_options is None:  # a head that never saw an image has no say
            trained = next(filter(recorded_image_training, reversed(names)), None)
            image_options = (TargetSpec.of_head(trained, spec.source) if trained else spec).image_options
        return replace(spec, index_cache=index_cache or spec.index_cache, image_options=image_options)

    def _check_values(self) -> None:
        for option, lowest in _MINIMUMS.items():
            count = getattr(self, option)
            if count is not None and count < lowest:
                raise UserError(f"{_flag(option)} is {count}, but must be at least {lowest}.")
        types = {"kernels": KernelSetting, "parallelism": Parallelism, "image_input": ImageInput}
        for option, choices in zip(types, map(get_args, types.values()), strict=True):
            if self._given([option]) and (value := getattr(self, option)) not in choices:
                raise UserError(f"{_flag(option)} is {value}, but must be one of {', '.join(choices)}.")
        check_image_sources(self.image_folders, self.image_hosts)

    def _check_combinations(self) -> None:
        if self.index_topk_freq:
            self._refuse("--index-topk-freq", "index_topk_pattern")
        if self.server:
            self._refuse(
                "--server, which has its own head and settings", *_NOT_FOR_A_SERVER, *_SHAPE, *_DECODER
            )
            if not self.target:
                raise UserError("--server needs --target, for its tokenizer and chat template.")
        elif self.baseline_server:
            raise UserError("--baseline-server needs --server.")
        elif not self.heads:
            raise UserError("Name a head with --draft, or a server with --server.")
        if self.features:
            mode = "--features, which measures a chain on stored text"
            self._refuse(mode, *_QUESTIONS, *_IMAGE_FILES, "topk", "verify_drafts", *_DECODER)
        elif self._given(["hardware", "parallelism", "context"]):
            raise UserError(
                "--hardware, --parallelism and --context are for an estimate, which needs --features."
            )
        if self.tune:
            self._refuse("--tune, which chooses the shape", *_SHAPE)
        if self._given(["depth", "topk"]):  # otherwise the heads have a say in the shape
            depth = 3 if self.depth is None else self.depth
            shape = TreeShape.of(depth, self.topk, self.tree_tokens, self.verify_drafts)
            shape.require_chain_if(self.sample_drafts)
        if (self.top_p < 1 or self.target_top_k or self.sample_drafts) and not self.target_temperature:
            raise UserError("--top-p, --target-top-k and --sample-drafts need a --temperature above 0.")

    def _given(self, options: Sequence[str]) -> list[str]:
        """Return the options that do not have their default value."""
        return [
            option
            for option in options
            if getattr(self, option) not in (getattr(EvalRequest, option), None, [], {})
        ]

    def _refuse(self, mode: str, *options: str) -> None:
        if given := self._given(options):
            raise UserError(f"{' and '.join(map(_flag, given))} cannot be used with {mode}.")


def folders_in(given: Name | Sequence[Name]) -> list[Path]:
    """Return the folders of a repeatable option, for which a program may pass one name in place of a list."""
    return [Path(name) for name in ([given] if isinstance(given, Name) else given)]


def recorded_temperature(heads: Sequence[Name], features: Name | Sequence[Name]) -> float:
    """Return the serving temperature of the last run in `features`, or else of the last head's run, or 0."""
    runs = [
        folder.parent if folder == RunFolder(folder.parent).features_dir else folder
        for folder in folders_in(features)
    ]
    origins = (find_origin(str(name)) for name in reversed([*heads, *runs]))
    return next((origin.temperature for origin in origins if origin and origin.recipe), 0.0)


def check_files(prompts: Name | None, reports: Sequence[Path]) -> None:
    """Refuse a wrong prompts or report path now, not after the long evaluation."""
    if prompts is not None and not str(prompts).strip():
        raise UserError("--prompts is empty. Name a file, or leave it out for the built-in questions.")
    paths = [path.resolve() for path in (*reports, Path(prompts or ".").expanduser())]
    for file in reports:
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name a file for the report.")
        if paths.count(file.resolve()) > 1:
            raise UserError(f"{file} is named twice among --prompts, --json and --html, and would be lost.")
        probe = file.with_name(f".{file.name}.probe")
        write_text(probe, "")
        probe.unlink()


def check_image_sources(folders: Sequence[Name], hosts: Sequence[str]) -> None:
    """Refuse a folder or a host that could never give an image."""
    if isinstance(folders, str | Path) or isinstance(hosts, str):  # each character would count, even / or *
        raise UserError("image_folders and image_hosts must be lists.")
    for folder in folders:
        if not (str(folder).strip() and Path(folder).expanduser().is_dir()):
            raise UserError(f"There is no folder {str(folder)!r} for images.")
    for host in hosts:
        try:
            TypeAdapter(Host).validate_python(host)
        except ValidationError:
            raise UserError(f"{host!r} is no host for images. Leave out the scheme, port and path.") from None


def _flag(option: str) -> str:
    return "--draft" if option == "heads" else "--" + option.replace("_", "-")
