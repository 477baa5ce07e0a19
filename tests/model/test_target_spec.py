"""`TargetSpec` is the one way to open a target."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_nothing_else_opens_a_targets_weights():
    sources = [
        path
        for top in ("model", "data", "train", "serving_eval", "cli")
        for path in (ROOT / top).rglob("*.py")
    ]
    openers = {path.relative_to(ROOT).as_posix() for path in sources if "ModelWeights(" in path.read_text()}
    # An EAGLE or MTP head is stored like a target, and is read with the same class.
    assert openers == {"model/target_spec.py", "model/head_files/eagle_and_mtp.py"}
