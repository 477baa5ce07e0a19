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
    """The draft depth at each batch size, and how drafts are chosen.

    `depths` holds (batch size, a chain's depth), in ascending order. Depth 0 turns the head off.
    A depth holds from above the batch size before it up to its own, and the last one for all above.
    """

    depths: tuple[tuple[int, int], ...] = ()
    sampled: bool = False
    adaptive: bool = False  # vLLM on Blackwell: verify only the confident drafts. It sets how many

    @property
    def ranges(self) -> list[list[int]]:
        """The [first batch size, last batch size, depth] of each run of equal depths; empty for one run."""
        ranges: list[list[int]] = []
        for size, depth in self.depths:
            if ranges and ranges[-1][2] == depth:
                ranges[-1][1] = size
            else:
                ranges.append([ranges[-1][1] + 1 if ranges else 1, size, depth])
        return ranges if len(ranges) > 1 else []

    def for_vllm(self) -> dict[str, Any]:
        """Return the keys of --speculative-config. Past the last range, vLLM keeps its depth."""
        keys: dict[str, Any] = {"num_speculative_tokens_per_batch_size": self.ranges} if self.ranges else {}
        keys |= {"enable_adaptive_verification": True} if self.adaptive else {}
        return keys | ({"draft_sample_method": "probabilistic"} if self.sampled else {})

    def for_sglang(self) -> tuple[str, list[str]]:
        """Return a command to run first, and flags. With one candidate for each range, nothing adapts."""
        flags = ["--speculative-use-rejection-sampling"] if self.sampled else []
        if not self.ranges:
            return "", flags
        steps = {first: {"candidate_steps": [depth]} for first, _, depth in self.ranges}
        flags += ["--speculative-adaptive", "--speculative-adaptive-config", _SGLANG_STEPS]
        return write_json_command(_SGLANG_STEPS, steps), flags

    def for_tensorrt(self) -> dict[str, Any]:
        """Return the keys of speculative_config.

        TensorRT-LLM gets one depth, because its releases disagree on how a schedule is read.
        """
        ranges = self.ranges
        keys: dict[str, Any] = {"max_concurrency": ranges[-2][1]} if ranges and not ranges[-1][2] else {}
        return keys | ({"use_rejection_sampling": True} if self.sampled else {})


def write_json_command(file: str, content: object) -> str:
    """Return the start of a shell command, which writes `content` as JSON. That is YAML too."""
    write = shlex.join(["printf", r"%s\n", json.dumps(content, ensure_ascii=False)])
    return f"{write} > {file} && "
