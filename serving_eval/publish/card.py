"""A head's model card."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from eagle3_mla.console import printable
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.block_config import BlockConfig
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.layers.rope import Yarn
from eagle3_mla.recipe.draft import TARGETS_OWN
from eagle3_mla.recipe.run_record import WITHHELD, publishable
from eagle3_mla.serving_eval.engines.commands import PARALLELISM, ServeOptions, serve_commands
from eagle3_mla.serving_eval.engines.drafting_flags import ADAPTIVE_NEEDS
from eagle3_mla.serving_eval.engines.findings import SGLANG, VLLM, Effect, Finding, describe_effects, verdict
from eagle3_mla.serving_eval.publish.card_results import CardResults
from eagle3_mla.serving_eval.speculation.drafters import shape_for

PLOT = "acceptance.png"
_UNNAMED_TARGET = "TARGET"


@dataclass(frozen=True)
class Card:
    repo: str
    target: str | None  # its Hub name
    head: HeadConfig
    launch: ServeOptions
    findings: Sequence[Finding]
    recipe: Mapping[str, Any] | None
    results: CardResults | None
    license: str | None
    trained_lengths: str
    untrained: bool = False  # the run kept its starting head
    start_verdict: str | None = None  # of a fine-tune against its starting head
    repairs: Sequence[str] = ()
    is_unmeasured: bool = False  # nothing has tested whether its weights fit its config
    image_training: str | None = None  # what it was trained for, if the target takes images

    def text(self) -> str:
        sections = [*self._opening(), *self._warnings(), *self._results(), *self._serving()]
        sections += [*self._shape(), *self._recipe()]
        return f"---\n{self._metadata().to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"

    def _warnings(self) -> Iterator[str]:
        """Say what the gate held against the head. The faults of one engine stand under Serving."""
        for finding in self.findings:
            if finding.is_fault() and not finding.effects:
                yield f"> **Warning:** {_escape(finding.problem)}"
        if self.is_unmeasured:
            yield "> **Warning:** Whether these weights fit their config was not measured before the push."
        if self.start_verdict not in (None, "better"):
            yield (
                "> **Warning:** This fine-tune has not been shown to beat the head that it started from. "
                f"The verdict is `{_escape(str(self.start_verdict))}`."
            )

    def _metadata(self) -> ModelCardData:
        results = None
        if self.results and not self.results.trained_on:
            prompts = printable(self.results.conditions.prompts)
            result = EvalResult(
                task_type="text-generation",
                dataset_name=prompts,
                dataset_type=re.sub(r"[^\w./-]", "-", prompts),
                metric_type="acceptance_length",
                metric_value=round(self.results.length.value, 3),
            )
            results = [result]
        return ModelCardData(
            license=self.license,
            base_model=self.target,
            pipeline_tag="text-generation",
            inference=False,
            tags=[self.head.kind, "speculative-decoding", "draft-model", "mla", "eagle3-mla"],
            model_name=self.repo.partition("/")[2] if results else None,
            eval_results=results,
        )

    def _opening(self) -> Iterator[str]:
        yield f"# {_escape(self.repo.partition('/')[2])}"
        named = f"[{_escape(self.target)}](https://huggingface.co/{self.target})" if self.target else None
        kind = kind_of(self.head)
        yield (
            f"{kind.article.title()} {kind.title} with MLA for {named or 'a target that is not on the Hub'}. "
            "It is no model of its own: an engine runs it beside the target for speculative decoding."
        )

    def _results(self) -> Iterator[str]:
        yield "## Results"
        results = self.results
        if results is None:
            yield "None were given with this head. To measure it:"
            yield _code(f"eval-accept --target {self.target or _UNNAMED_TARGET} --draft {self.repo}", "sh")
            return
        estimated = " (estimate)" if results.estimate else ""
        rows = {
            "Draft": results.shape,
            "Input at an image": results.image_input,
            f"Acceptance length{estimated}": results.length,
            "Accepted by position": " ".join(f"{share:.0%}" for share in results.by_position),
            "Speedup": results.speedup and f"{results.speedup:.2f}x",
        }
        rows |= {f"Acceptance length, {name}": found for name, found in results.by_images.items()}
        rows |= {f"Acceptance length, {mode}": f"{found:.2f}" for mode, found in results.by_mode.items()}
        if len(results.by_category) > 1:
            rows |= {
                f"Acceptance length, {name}": f"{found:.2f}" for name, found in results.by_category.items()
            }
        yield _table("Measure", rows)
        where = {"decoder": "in its own decoder", "features": "without decoding", "server": "on a server"}
        yield (
            f"Measured by `eval-accept` {where.get(results.conditions.source, '')}: "
            f"{_escape(str(results.conditions))}. Acceptance length counts the target's own token."
        )
        if results.estimate and results.conditions.source == "features":
            yield (
                "It is an estimate, because the head drafted along stored replies, which the target might "
                "not have written at this temperature. Decoding may give a higher or a lower figure."
            )
        if results.conditions.source == "server":
            yield "A server does not say which head it runs, so nothing ties these figures to these weights."
        if results.is_other_quantization:
            yield "They were measured beside another quantization of the target."
        if results.trained_on is None:
            yield "Whether the head was trained on this text is not known."
        elif results.trained_on:
            yield (
                f"> **Warning:** The head was trained on {results.trained_on:,} of these "
                f"{results.conditions.questions:,} questions, so these figures are too good."
            )
        yield f"![Share of rounds that accept each draft position]({PLOT})"

    def _serving(self) -> Iterator[str]:
        yield "## Serving"
        if not self.target:
            yield f"Replace `{_UNNAMED_TARGET}` with the target's folder."
        yield self.trained_lengths
        if self.image_training:
            yield _escape(self.image_training)
        for finding in self.findings:
            if finding.effect() > Effect.SERVES:
                export = f" {finding.fix}" if finding.is_format_limit and finding.export_options else ""
                yield f"{_escape(finding.problem)} {describe_effects(finding.effects)}{export}"
        shape = (self.results and self.results.shape) or shape_for([self.head])
        target = self.target or _UNNAMED_TARGET
        best_chain = self.results and self.results.best_chain
        commands = serve_commands(target, self.repo, best_chain or shape.depth, launch=self.launch)
        if shape.topk > 1 and self.launch.takes_trees and SGLANG in commands:
            tree = serve_commands(target, self.repo, shape.depth, shape.topk, shape.tokens, self.launch)
            commands[SGLANG] = tree[SGLANG]
        engines = [engine for engine in commands if verdict(self.findings, engine) < Effect.MISREADS]
        for engine in engines:
            yield f"{engine} (not known to work):" if verdict(self.findings, engine) else f"{engine}:"
            yield _code(commands[engine], "sh")
        if shape.verified and VLLM in engines:
            adaptive = replace(self.launch, drafting=replace(self.launch.drafting, adaptive=True))
            yield f"vLLM, verifying fewer drafts as in the results, {ADAPTIVE_NEEDS}:"
            yield _code(serve_commands(target, self.repo, shape.depth, launch=adaptive)[VLLM], "sh")
        if engines:
            yield PARALLELISM

    def _shape(self) -> Iterator[str]:
        head = self.head
        attention = self.head.attention
        yarn = self.head.rope.scaling
        widths = (attention.kv_lora_rank, attention.nope_width, attention.rope_width, attention.value_width)
        kind = kind_of(head)
        rows = {
            "Aux layers (the stream entering each)": kind.reads_aux_states
            and ", ".join(map(str, head.aux_layers)),
            "Aux states (`target.aux_state`)": head.aux_state,
            "Layers": (kind.takes("layers") or kind.part_of_target) and head.layers,
            "Drafts in a block": method_of(head).depth,
            **(_attention_rows(head.block) if head.block else {}),
            "Mask token": None if (mask := method_of(head).mask_token) is None else str(mask),
            "Routed experts": head.experts and f"{head.experts.active} of {head.experts.routed}",
            "Draft vocabulary": f"{head.draft_vocab_size:,} of {head.vocab_size:,} tokens",
            "Hidden size": head.hidden_size,
            "Attention heads": attention.heads,
            "Latent, nope, rope and value sizes": ", ".join(map(str, widths)),
            "RoPE": f"base {head.rope.theta:,.0f}"
            + (f", YaRN {yarn.factor:g}" if isinstance(yarn, Yarn) else ""),
            "fc_norm, norm_output": kind.takes("fc_norm") and f"{head.fc_norm}, {head.norm_output}".lower(),
        }
        yield "## The head"
        yield _table("Setting", rows)
        if self.repairs:
            yield f"Its config was changed on export, with {_escape(' '.join(self.repairs))}."

    def _recipe(self) -> Iterator[str]:
        if self.recipe:
            recipe = publishable(self.recipe)
            recipe["target"] = {**recipe.get("target", {}), "model": self.target or WITHHELD}
            yield "## Training"
            yield self._start(recipe.get("draft", {}))
            if self.untrained:
                return
            if self.start_verdict == "better":
                yield "On held-out conversations, its verdict against that head is `better`."
            yield f"Its recipe follows. Paths, addresses and other free text read `{WITHHELD}`."
            yield _code(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).rstrip(), "yaml")

    def _start(self, draft: Mapping[str, Any]) -> str:
        name = None if draft.get("init_from") == TARGETS_OWN else draft.get("init_from")
        if not (name or kind_of(self.head).part_of_target):
            return "Trained with eagle3-mla, as a new head."
        start = "a head that is not on the Hub" if name else "the target's own MTP layer"
        if name and name != WITHHELD:
            start = f"[{_escape(name)}](https://huggingface.co/{name})"
        if self.untrained:
            return f"These are the weights of {start}. Fine-tuning with eagle3-mla did not improve on them."
        return f"Fine-tuned with eagle3-mla, starting from {start}."


def _attention_rows(block: BlockConfig) -> dict[str, object]:
    masks = block.attention_masks
    sliding = sum(bool(mask.window) for mask in masks)
    causal = sum(mask.causal for mask in masks)
    return {
        "Sliding layers": sliding and f"{sliding} of {len(masks)}, over {block.sliding_window:,} tokens",
        "Causal layers": causal and f"{causal} of {len(masks)}",
    }


def _escape(text: str) -> str:
    """Escape text, so that Markdown and HTML show it as it is."""
    text = printable(" ".join(text.split())).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", text)


def _code(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text, multiline=True)}\n{fence}"


def _table(title: str, rows: Mapping[str, object]) -> str:
    lines = [f"| {_escape(name)} | {_escape(str(value))} |" for name, value in rows.items() if value]
    return "\n".join([f"| {title} | Value |", "|---|---|", *lines])
