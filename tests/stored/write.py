"""Writes a tiny run with every stored format, for later releases to open. Run it once for each new version:

python -m tests.stored.write tests/stored/N
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch

from benchmarks.tiny_targets import tiny_model, tiny_tokenizer
from eagle3_mla.cli.api import load_recipe, run_stage
from eagle3_mla.data.batches.packing import Span, build_pack
from eagle3_mla.model.draft_methods import drafting_pass
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.fixtures.eagle_and_mtp import add_mtp
from tests.fixtures.other_trainers_heads import edit_config
from tests.fixtures.small_recipes import only_features

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
SIZES |= {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
SIZES |= {"moe_intermediate_size": 2, "n_routed_experts": 2, "n_group": 1, "topk_group": 1}
RECIPE = """\
output_dir: eagle3
target: {model: target}
data:
  path: prompts.jsonl
  held_out: 0.25
  regenerate: {backend: local, temperature: 0, max_new_tokens: 6}
train: {steps: 2, save_every: 1, batch_labels: 8, ttt_steps: 2, dtype: float32, start: random}
"""
_BLOCKS = ["draft.layers=1", "draft.token_rank=2", "train.ttt_steps=4", "train.anchor_every=1"]
RUNS = {
    "eagle3": ["draft.vocab_size=64", "capture.fp8_aux=true"],
    "eagle": ["draft.kind=eagle", "train.keep_checkpoints=1"],
    "mtp": ["draft.kind=mtp", "draft.freeze_experts=true"],
    "dspark": ["draft.kind=dspark", *_BLOCKS],
    "dflash2": ["draft.kind=dflash2", *_BLOCKS],
}


def recipe_of(run):
    """In the current folder."""
    return load_recipe("recipe.yaml", [f"output_dir={run}", *RUNS[run]])


@torch.no_grad()
def some_logits(run, head):
    """They depend on every tensor of the head, and on the stored features."""
    model, source = load_head(head, ModelWeights("target")), only_features(Path(run) / "features")["train"]
    pack = build_pack(source, [Span(0, 0, len(source[0].final))], 2)
    outputs = drafting_pass(model, attention="matmul")(pack)[:, -1]
    logits = model.draft_logits(model.lm_head(outputs), outputs, pack.next_tokens[-1])
    return (logits.topk(8).values if model.config.block else logits[:, :8]).tolist()


def write(folder):
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        model = tiny_model("v3", **SIZES)
        model.save_pretrained("target")
        tiny_tokenizer().save_pretrained("target")
        edit_config(Path("target"), num_nextn_predict_layers=1)
        add_mtp(Path("target"), model, "v3", None, **SIZES)
        Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": word}) + "\n" for word in "abcd"))
        Path("recipe.yaml").write_text(RECIPE)
        logits = {}
        for run in RUNS:
            run_stage(recipe_of(run), "train")
            heads = [Path(run, "head"), *Path(run).glob("checkpoints/step-*")]
            logits |= {head.as_posix(): some_logits(run, head) for head in heads}
            origin = json.loads(Path(run, "manifest.json").read_text()) | {
                "target": "target"
            }  # no local path
            Path(run, "manifest.json").write_text(json.dumps(origin))
            Path(run, "curves.png").unlink()
        for lock in [path for path in Path().rglob("*lock*") if path.is_file()]:
            lock.unlink()
        Path("logits.json").write_text(json.dumps(logits))
    return shutil.make_archive(str(folder), "xztar", folder)


if __name__ == "__main__":
    place = Path(sys.argv[1]).absolute()
    print(write(place))
    shutil.rmtree(place)
