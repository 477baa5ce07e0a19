"""How each engine is told to draft less under load, and to sample its drafts."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

_SGLANG_STEPS = "eagle3-sglang-steps.json"
# Adaptive verification needs CUDA graphs of varying query length, which no dense MLA back end has on Hopper.
ADAPTIVE_NEEDS = "on Blackwell only"


@dataclass(frozen=True)
class DraftingOptions:
    """`depths` holds (batch size, a chain's depth), in ascending order. Depth 0 turns the head off.

    A depth holds from above the batch size before it up to its own, and the last one for all above.
    """

    depths: tuple[tuple[int, int], ...] = ()
    sampled: bool = False
    adaptive: bool = False  # vLLM on Blackwell: verify only the confident drafts. It sets how many

    @property
    def ranges(self) -> list[list[int]]:
        """[first batch size, last batch size, depth] for each run of equal depths. Empty if there is one."""
        ranges: list[list[int]] = []
        for size, depth in self.depths:
            if ranges and ranges[-1][2] == depth:
                ranges[-1][1] = size
            else:
                ranges.append([ranges[-1][1] + 1 if ranges else 1, size, depth])
        return ranges if len(ranges) > 1 else []

    def for_vllm(self) -> dict[str, Any]:
        """Keys of --speculative-config. Past the last range, vLLM keeps its depth."""
        keys: dict[str, Any] = {"num_speculative_tokens_per_batch_size": self.ranges} if self.ranges else {}
        keys |= {"enable_adaptive_verification": True} if self.adaptive else {}
        return keys | ({"draft_sample_method": "probabilistic"} if self.sampled else {})

    def for_sglang(self) -> tuple[str, list[str]]:
        """A command that must come first, and flags. With one candidate for each range, nothing adapts."""
        flags = ["--speculative-use-rejection-sampling"] * self.sampled
        if not self.ranges:
            return "", flags
        steps = {first: {"candidate_steps": [depth]} for first, _, depth in self.ranges}
        flags += ["--speculative-adaptive", "--speculative-adaptive-config", _SGLANG_STEPS]
        return write_json_command(_SGLANG_STEPS, steps), flags

    def for_tensorrt(self) -> dict[str, Any]:
        """Keys of speculative_config. It gets one depth: its releases disagree on how a schedule is read."""
        ranges = self.ranges
        keys: dict[str, Any] = {"max_concurrency": ranges[-2][1]} if ranges and not ranges[-1][2] else {}
        return keys | ({"use_rejection_sampling": True} if self.sampled else {})


def write_json_command(file: str, content: object) -> str:
    """The start of a shell command, which writes `content` as JSON. That is YAML too."""
    write = shlex.join(["printf", r"%s\n", json.dumps(content, ensure_ascii=False)])
    return f"{write} > {file} && "
