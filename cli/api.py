"""The Python interface that programs may rely on. Every other module is internal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.cli.pilot.pilot import pilot
from eagle3_mla.cli.pipeline.early_stages import run_to_tokens
from eagle3_mla.cli.pipeline.eval_request import EvalRequest
from eagle3_mla.cli.pipeline.evaluation import compare, run_evaluation
from eagle3_mla.cli.pipeline.heads import CheckResult, ExportResult, check, export, push
from eagle3_mla.cli.pipeline.plan import PlanResult, plan
from eagle3_mla.cli.pipeline.report import report
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.cli.pipeline.run_defaults import load_recipe
from eagle3_mla.cli.pipeline.stages import run_to_features, run_to_head
from eagle3_mla.cli.status.run_status import RunStatus, status
from eagle3_mla.cli.verify.verifying import VerifyResult, verify
from eagle3_mla.data.chat.images import TargetImages
from eagle3_mla.data.chat.loading import validated_template
from eagle3_mla.data.conversations.conversation import BadRow, images_of
from eagle3_mla.data.conversations.messages import read_messages
from eagle3_mla.data.images.reader import NO_FILES, ImageReader
from eagle3_mla.data.prepare.row_counts import RowCounts
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.data import RowFormat
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.compare.comparison import Comparison
from eagle3_mla.serving_eval.evaluate.from_decoder import Execution, require_decodable
from eagle3_mla.serving_eval.forecast.result import PilotResult
from eagle3_mla.serving_eval.publish.push import PushResult
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.speculation.decoder import load_head_beside
from eagle3_mla.serving_eval.speculation.decoder_cache import DecoderCache
from eagle3_mla.serving_eval.speculation.drafters import shape_for
from eagle3_mla.train.checkpoints.best_head import exported_result
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.parallel.first_rank import on_first_rank
from eagle3_mla.train.step.held_out import HeldOutResult

__all__ = [
    "Answer",
    "CheckResult",
    "Comparison",
    "ExportResult",
    "PilotResult",
    "PlanResult",
    "PushResult",
    "Recipe",
    "Report",
    "RunStatus",
    "Speculator",
    "StageResult",
    "UserError",
    "VerifyResult",
    "check",
    "compare",
    "evaluate",
    "export",
    "load_recipe",
    "pilot",
    "plan",
    "push",
    "run_stage",
    "status",
    "verify",
]

Stage = Literal["prepare", "capture", "train", "report"]


@dataclass(frozen=True)
class StageResult:
    """What `run_stage` did, and what the run has now. The fields of stages after the one asked are None."""

    ran: tuple[str, ...]  # the stages that had work to do, of regenerate, prepare, capture, train and report
    rows: RowCounts  # the fields of `prepare --json`
    temperature: float  # the serving temperature
    features_dir: Path | None = None
    head_dir: Path | None = None
    step: int | None = None  # that `head_dir` holds; 0 is a starting head that no checkpoint beat
    held_out: HeldOutResult | None = None  # that step's acceptance, unless nothing is held out
    report: Report | None = None


def run_stage(recipe: Recipe, stage: Stage, overwrite: bool = False) -> StageResult:
    """Run `stage` and every missing stage before it, and return what was done. Nothing is pushed."""
    if stage not in get_args(Stage):
        raise UserError(f"There is no stage {stage}. The stages are {', '.join(get_args(Stage))}.")
    later: dict[str, Any] = {}
    if stage == "prepare":
        run = ResolvedRun(recipe)
        on_first_rank(Launch.from_environment(), lambda: run_to_tokens(run, overwrite))
    elif stage == "capture":
        run = ResolvedRun(recipe)
        run_to_features(run, overwrite)
    else:

        def collect(run: ResolvedRun) -> None:
            step, held_out = exported_result(Checkpoints(run.recipe.checkpoints_dir))
            later.update(head_dir=run.recipe.head_dir, step=step, held_out=held_out)
            if stage == "report":
                later.update(report=report(run))

        run = run_to_head(recipe, overwrite, collect)
    rows = row_counts_of(TokenStore(run.recipe.tokens_dir))
    features = None if stage == "prepare" else run.recipe.features_dir
    return StageResult(tuple(run.ran), rows, serving_temperature(run.recipe), features, **later)


def evaluate(*heads: str | Path, **options: Any) -> Report:
    """Measure acceptance and speedup. `options` are those of `eval-accept`: the fields of `EvalRequest`."""
    return run_evaluation(EvalRequest(heads, **options))


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # with the stop token, if one ended it
    acceptance_length: float | None  # None for an answer of one token


class Speculator:
    """A target and a head, loaded for decoding on the default device.

    A head that comes from a run gets the target at that run's commit, and with its settings. A prompt may
    come from anyone, so its images' paths must lead into `image_folders`, and its URLs to `image_hosts`.
    """

    def __init__(
        self,
        target: str | Path,
        head: str | Path,
        *,
        dtype: str = "auto",
        template_options: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        image_input: ImageInput | None = None,
        image_options: Mapping[str, Any] | None = None,
        image_folders: Sequence[str | Path] = (),
        image_hosts: Sequence[str] = (),
    ) -> None:
        request = EvalRequest(
            [head],
            target,
            image_input=image_input,
            image_options=image_options,
            image_folders=image_folders,
            image_hosts=image_hosts,
        )
        (head,) = request.head_names
        spec = request.target_spec()
        weights = spec.open()
        read_head_config(head, weights)  # a head that does not fit is refused before the long load
        tokenizer = load_tokenizer(weights.files.source, trust_remote_code)
        images = TargetImages(weights.files, spec.image_options, tokenizer)
        self._new_reader = partial(ImageReader, images, None, list(map(Path, image_folders)), image_hosts)
        self._template = validated_template(tokenizer, template_options, "template_options: ", images)
        self._stops = stop_tokens(weights.files.source, tokenizer)
        require_decodable(weights, Execution(dtype))
        model = load_target(weights, dtype)
        self._decoders = DecoderCache(model, load_head_beside(head, weights, model), self._stops, image_input)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = 256,
        depth: int | None = None,
        topk: int = 1,
        tree_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        sample_drafts: bool = False,
    ) -> Answer:
        """Answer a prompt.

        `prompt` is a user's message, or a conversation as a list of OpenAI-style messages, which may
        have images.
        """
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            # A reader keeps the bytes of every image that it has met, so each prompt gets a new one.
            messages = self._new_reader().messages(read_messages(given, RowFormat()), NO_FILES)
            ids = self._template.prompt_ids(messages)
        except BadRow as error:
            cause = str(error).replace("data.image_", "image_")
            raise UserError(f"The prompt cannot be used: {cause}.") from error
        sampling = Sampling(temperature, top_p, seed=seed, sample_drafts=sample_drafts)
        shape = shape_for([self._decoders.head.config], depth, topk, tree_tokens)
        request = Request(ids, max_new_tokens, images=images_of(messages))
        reply = self._decoders.answer(request, shape, sampling)
        text = self._template.decode([token for token in reply.tokens if token not in self._stops])
        return Answer(text, reply.tokens, Acceptance.of(reply.gains, shape.depth).length)
