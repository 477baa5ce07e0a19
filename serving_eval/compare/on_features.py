"""A comparison of heads on the features that a run holds out. No target runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eagle3_mla.data.lineage import Lineage
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.compare.comparison import Comparison, compare_heads
from eagle3_mla.serving_eval.evaluate.conversations import prompts_in
from eagle3_mla.serving_eval.evaluate.from_features import evaluate_text
from eagle3_mla.serving_eval.evaluate.stored_text import stored_text


def compare_on_features(
    weights: ModelWeights,
    heads: Sequence[str],
    folders: Sequence[Path],
    depth: int,
    limit: int | None = None,
    temperature: float = 0.0,
    image_input: ImageInput | None = None,
) -> Comparison:
    """Set each head against the first, on the held-out samples of the runs or stores in `folders`."""
    text = stored_text(weights, heads, folders)
    if text.split != "held_out":
        raise UserError(
            f"{text.origin} holds nothing out, and training samples prove nothing. Give --prompts FILE or "
            "the --features of another run, or train with a larger data.held_out."
        )
    if text.all_sources is None:
        raise UserError(
            f"The tokens of the run behind {text.origin} are gone, damaged or no longer those that were "
            "captured. Only they give each sample's data source, and a loss on one source could hide in the "
            "total. Run `eagle3-mla prepare` on that run's recipe and name the run, or give --prompts FILE."
        )
    text = replace(text, indices=text.indices[:limit])
    device = default_device()
    report = evaluate_text(
        weights,
        text,
        depth,
        device,
        inference_dtype("auto", device),
        Sampling(temperature),
        image_input=image_input,
    )
    report.notes.extend(text.doubts)
    seen = {name: samples.intersection(text.indices) for name, samples in text.seen.items()}
    prompts = {index: prompts_in(text.sample(index)) for index in text.indices}
    store = text.features[heads[0]].store
    checked = {run for head in heads for run in Lineage(head).selections(store)}
    return compare_heads(report, prompts, seen, text.all_sources or (), checked)
