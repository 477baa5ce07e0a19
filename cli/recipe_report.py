"""The last stage of `run`: the report on a recipe's head."""

from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.progress import is_main_process
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.evaluate import Execution, evaluate
from eagle3_mla.serving_eval.report.files import deliver
from eagle3_mla.serving_eval.tree_shape import TreeShape
from eagle3_mla.serving_eval.workload import WorkloadSettings


def report(recipe: Recipe) -> None:
    if not is_main_process():
        return
    settings = WorkloadSettings(timed=3, trust_remote_code=recipe.target.trust_remote_code)
    target, execution = Checkpoint(recipe.target.model), Execution(recipe.target.dtype)
    found = evaluate(target, [str(recipe.head_dir)], TreeShape.of(), settings, execution)
    folder = recipe.head_dir.parent
    deliver(found, folder / "report.json", folder / "report.html")
