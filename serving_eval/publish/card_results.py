"""The figures of one head in a report's JSON file, without the paths that the report holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from eagle3_mla.data.chat.modes import NOT_THINKING, THINKING
from eagle3_mla.data.migrations.reports import digest_in_report
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.model.storage.checksums.head import head_checksum
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_fingerprint import fingerprint_difference
from eagle3_mla.recipe.run_record import hub_name
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.evaluate.workload import HELD_OUT_PROMPTS
from eagle3_mla.serving_eval.publish.hub import is_public_data_set
from eagle3_mla.serving_eval.report.as_json import FORMAT, VERSION
from eagle3_mla.serving_eval.report.results import WITH_IMAGES, WITHOUT_IMAGES, Conditions
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


class MismatchedReport(UserError):
    """The report is valid, but does not show what these weights achieve beside this target."""


@dataclass(frozen=True)
class CardLength:
    """An acceptance length with its 95% interval, if it has one."""

    value: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, found: Mapping[str, Any]) -> "CardLength":
        ends = found["acceptance_interval"]
        return cls(float(found["acceptance_length"]), ends and (float(ends[0]), float(ends[1])))

    def __str__(self) -> str:
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return f"{self.value:.2f}{interval}"


@dataclass(frozen=True)
class CardResults:
    conditions: Conditions
    shape: TreeShape | None
    length: CardLength
    by_position: list[float]
    by_category: Mapping[str, float]
    by_mode: Mapping[str, float]
    by_images: Mapping[str, CardLength]
    speedup: float | None
    estimate: bool
    best_chain: int | None = None  # the depth of the fastest plain chain that `--tune` tried
    trained_on: int | None = None  # how many of the questions, if that is known
    image_input: ImageInput | None = None
    is_other_quantization: bool = False  # of the target that they were measured beside


def read_results(path: Path, head: Path, weights: list[Path], target: ModelWeights) -> CardResults:
    """Return the head's figures in a report. Figures belong to the head whose digest they carry.

    Those without one belong to it if they name it and are no older than its `weights`.
    """
    report = read_json(path)
    if report.get("format") != FORMAT or report.get("version") != VERSION:
        raise UserError(f"{path} is not a report of this release. Write one with `eval-accept --json`.")
    try:
        served = report["conditions"]["source"] == "server"  # a server does not tell which head it has
        digest = digest_in_report(head, head_checksum(head), [each.get("digest") for each in report["heads"]])
        entries = [each for each in report["heads"] if each.get("digest") == digest]
        entries += [each for each in report["heads"] if served or _refers_to(each["draft"], head)]
        if not entries:
            raise MismatchedReport(f"{path} has no results for {head}.")
        entry = entries[0]
        if entry.get("digest") not in (None, digest):
            raise MismatchedReport(f"{path} was measured on other weights than those now in {head}.")
        if not entry.get("digest") and any(file.stat().st_mtime > path.stat().st_mtime for file in weights):
            raise MismatchedReport(f"{path} is older than the weights in {head}.")
        if entry["acceptance_length"] is None:
            raise MismatchedReport(f"{path} counts no round of {head}.")
        if report["conditions"]["source"] == "features" and list(entry["acceptance_by_category"]) == [
            "train"
        ]:
            raise MismatchedReport(f"{path} was measured on training samples, since none were held out.")
        if report.get("foreign_sources"):
            raise MismatchedReport(
                f"{path} is an estimate on replies that are not the target's own, so it may be far too high. "
                "`eval-accept --prompts FILE` measures the head by decoding."
            )
        difference = None
        if fingerprint := report.get("target_fingerprint"):
            difference = fingerprint_difference(fingerprint, target)
            is_same_model = not (difference and difference.is_other_model)
        else:  # an earlier release's report only names its target
            named = report["conditions"]["target"]
            folder = target.files.folder
            is_same_model = served or named == target.files.name or bool(folder and _refers_to(named, folder))
        if not is_same_model:
            raise MismatchedReport(f"{path} was measured beside another target than {target.files.name}.")
        return replace(_results(report, entry), is_other_quantization=bool(difference))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged ({error!r}). Write it again with `eval-accept --json`."
        ) from error


def _refers_to(name: str, folder: Path) -> bool:
    """Return whether `name` names `folder`.

    A relative path may be from another folder, so its end is compared.
    """
    named = Path(name).expanduser()
    parts = folder.resolve().parts
    return named.resolve() == folder.resolve() or (
        len(named.parts) > 1 and parts[-len(named.parts) :] == named.parts
    )


def _results(report: Mapping[str, Any], entry: Mapping[str, Any]) -> CardResults:
    conditions = Conditions(**report["conditions"])
    prompts = "captured features" if conditions.source == "features" else "a local file"
    if conditions.prompts.startswith("builtin:") or conditions.prompts == HELD_OUT_PROMPTS:
        prompts = conditions.prompts
    elif report.get("prompts_on_hub") and (name := hub_name(conditions.prompts)):
        prompts = name if is_public_data_set(name) else "a data set that is not known to be public"
    device = conditions.device.partition(" serving ")[0]  # a server names its model, often by a path
    categories = {name: found["acceptance_length"] for name, found in entry["acceptance_by_category"].items()}
    if not conditions.prompts.startswith("builtin:"):  # the names are the user's, or those of their files
        word = "source" if conditions.source == "features" else "category"
        categories = {f"{word} {number}": length for number, length in enumerate(categories.values(), 1)}
    modes = {name: found["acceptance_length"] for name, found in entry.get("acceptance_by_mode", {}).items()}
    images = entry.get("acceptance_by_images", {})
    measured = [name for name in (WITH_IMAGES, WITHOUT_IMAGES) if images.get(name, {}).get("rounds")]
    tried = (TreeShape(**trial["shape"]) for trial in entry.get("tuning", ()))  # the best come first
    return CardResults(
        conditions=replace(conditions, target="", prompts=prompts, device=device),
        shape=entry["shape"] and TreeShape(**entry["shape"]),
        length=CardLength.of(entry),
        by_position=[float(share) for share in entry["acceptance_by_position"]],
        by_category={name: float(length) for name, length in categories.items() if length},
        by_mode={name: float(modes[name]) for name in (THINKING, NOT_THINKING) if modes.get(name)},
        by_images={name: CardLength.of(images[name]) for name in measured},
        speedup=entry["speedup"] and float(entry["speedup"]),
        estimate=bool(report["estimate"]),
        best_chain=next((shape.depth for shape in tried if shape.is_plain_chain), None),
        trained_on=None if entry.get("trained_on") is None else int(entry["trained_on"]),
        image_input=entry.get("image_input") if entry.get("image_input") in get_args(ImageInput) else None,
    )
