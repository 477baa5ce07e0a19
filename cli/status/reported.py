"""What a finished run's report found, as far as its status shows it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


@dataclass(frozen=True)
class ReportedAcceptance:
    length: float
    interval: list[float] | None  # 95%
    temperature: float
    is_decoded: bool  # otherwise it was worked out from stored replies
    shape: str
    advice: str | None = None  # on whether the head pays
    foreign_sources: list[str] = field(default_factory=list)  # their replies are not the target's own


def reported_acceptance(paths: RunFolder) -> ReportedAcceptance | None:
    """Return the figure in the run's report.json, unless that is of another head or an earlier one."""
    with suppress(OSError, UserError, KeyError, TypeError, ValueError):
        report = read_json(paths.report_json)
        written = max(file.stat().st_mtime for file in paths.head_dir.glob("*.safetensors"))
        is_of_head = Path(report["draft"]).parts[-2:] == paths.head_dir.resolve().parts[-2:]
        if is_of_head and written <= paths.report_json.stat().st_mtime:
            return ReportedAcceptance(
                float(report["acceptance_length"]),
                report["acceptance_interval"],
                report["conditions"]["temperature"],
                report["conditions"]["source"] == "decoder",
                str(TreeShape(**report["shape"])),
                next(iter(report["advice"]), None),
                report.get("foreign_sources", []),
            )
    return None
