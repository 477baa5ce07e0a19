"""What a check finds, and the verdict that follows for each engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

ENGINES = ("vLLM", "SGLang", "TensorRT-LLM")
VLLM, SGLANG, TENSORRT = ENGINES


class Effect(IntEnum):
    """What an engine does with a head, from best to worst."""

    SERVES = 0
    UNCONFIRMED = 1
    MISREADS = 2  # no error, and fewer drafts accepted
    REFUSES = 3

    def __str__(self) -> str:
        return ("should serve it", "is not known to serve it", "misreads it", "refuses it")[self]


def refused(*engines: str) -> dict[str, Effect]:
    """Return the effects of a finding for which these engines refuse a head. With none named, all do."""
    return dict.fromkeys(engines or ENGINES, Effect.REFUSES)


def misread(*engines: str) -> dict[str, Effect]:
    return dict.fromkeys(engines or ENGINES, Effect.MISREADS)


def unconfirmed(*engines: str) -> dict[str, Effect]:
    return dict.fromkeys(engines or ENGINES, Effect.UNCONFIRMED)


EXPORT = "Export it again."


@dataclass(frozen=True)
class Finding:
    problem: str
    effects: Mapping[str, Effect] = field(default_factory=dict)  # an engine that is left out is not affected
    fix: str = EXPORT
    export_options: tuple[str, ...] = ()  # what an export needs to put it right
    is_target_limit: bool = False  # a limit of the target: no head for it would do better
    is_format_limit: bool = False  # written for other engines: a fault only if all that are asked about fail

    def effect(self, engines: Iterable[str] = ENGINES) -> Effect:
        return max(self.effects.get(engine, Effect.SERVES) for engine in engines)

    def is_fault(self, engines: Iterable[str] = ENGINES) -> bool:
        if self.is_format_limit:
            return all(self.effect([engine]) >= Effect.MISREADS for engine in engines)
        return not self.is_target_limit and self.effect(engines) >= Effect.MISREADS


def verdict(findings: Iterable[Finding], engine: str) -> Effect:
    return max((finding.effect([engine]) for finding in findings), default=Effect.SERVES)


def describe_effects(effects: Mapping[str, Effect]) -> str:
    """Describe the effects, as in: Refused by vLLM. Misread by SGLang and TensorRT-LLM."""
    openings = {
        Effect.REFUSES: "Refused by",
        Effect.MISREADS: "Misread by",
        Effect.UNCONFIRMED: "Unconfirmed in",
    }
    sentences = []
    for effect, opening in openings.items():
        if engines := [engine for engine in ENGINES if effects.get(engine) == effect]:
            sentences.append(f"{opening} {'every engine' if len(engines) > 2 else ' and '.join(engines)}.")
    return " ".join(sentences)
