"""The last stage of `run`: the report on a recipe's head."""

from eagle3_mla.console import is_main_process
from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.model.decoding.capacity import decoding_obstacle
from eagle3_mla.model.devices import default_device, training_dtype
from eagle3_mla.model.head_files.eagle_and_mtp import ships_mtp
from eagle3_mla.model.head_files.folder import head_kind
from eagle3_mla.model.heads.kinds import TARGETS_OWN
from eagle3_mla.model.target.checkpoint import open_target
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.evaluate.from_decoder import Execution, evaluate
from eagle3_mla.serving_eval.evaluate.from_features import evaluate_features
from eagle3_mla.serving_eval.evaluate.workload import WorkloadSettings
from eagle3_mla.serving_eval.report.output import deliver
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_TIMED_PROMPTS = 3


def report(recipe: Recipe) -> None:
    """On the built-in prompts, or on the held-out features where the target cannot decode."""
    if not is_main_process():
        return
    target, heads, shape = open_target(recipe), [str(recipe.head_dir)], TreeShape.of()
    if head_kind(recipe.head_dir).part_of_target and ships_mtp(target):
        heads.append(TARGETS_OWN)  # what the fine-tuning has to beat
    execution = Execution(recipe.target.dtype)
    if obstacle := decoding_obstacle(target.config, execution.dtype):
        device = default_device()
        dtype = training_dtype(recipe.train.dtype, device)
        found = evaluate_features(target, heads, [recipe.features_dir], shape.depth, None, device, dtype)
        found.notes.append(f"The target cannot decode here: {obstacle}.")
    else:
        settings = WorkloadSettings(
            timed=_TIMED_PROMPTS,
            template_options=recipe.data.template_options,
            chat_template=load_template(recipe).tokenizer.chat_template,
            trust_remote_code=recipe.target.trust_remote_code,
        )
        found = evaluate(target, heads, shape, settings, execution)
    folder = recipe.head_dir.parent
    deliver(found, folder / "report.json", folder / "report.html")
