"""Kinds of head are records: every table has each kind, and no code compares a kind with a name."""

import ast
import json
from pathlib import Path
from typing import get_args

import pytest

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import FILES, head_kind
from eagle3_mla.model.heads.kinds import KINDS
from eagle3_mla.recipe.draft import DraftSettings, KindName
from eagle3_mla.serving_eval.engines.rules import RULES

ROOT = Path(__file__).parents[3]
FOLDERS = ("core", "model", "data", "train", "serving_eval", "cli", "benchmarks")


def comparisons_with_a_kinds_name(source):
    """The lines that test for a name: by ==, by `in` a literal, by `match`, or in a dict literal."""
    for node in ast.walk(ast.parse(source)):
        operands = []
        if isinstance(node, ast.Compare):
            is_substring_test = isinstance(node.ops[0], ast.In | ast.NotIn)
            operands = node.comparators if is_substring_test else [node.left, *node.comparators]
        elif isinstance(node, ast.MatchValue):
            operands = [node.value]
        elif isinstance(node, ast.Subscript) and isinstance(node.value, ast.Dict):
            operands = node.value.keys
        values = [each for operand in operands for each in getattr(operand, "elts", [operand])]
        if any(isinstance(value, ast.Constant) and value.value in KINDS for value in values):
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'a.kind != "eagle3"',
        '"mtp" == kind',
        'kind in ("eagle", "x")',
        '{"mtp": 2}[kind]',
        'match k:\n case "mtp": pass',
    ],
)
def test_a_comparison_with_a_name_is_seen(source):
    assert list(comparisons_with_a_kinds_name(source))


def test_no_code_compares_a_kind_with_a_name():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    assert [
        f"{path}:{line}" for path in paths for line in comparisons_with_a_kinds_name(path.read_text())
    ] == []


def test_every_kind_has_a_record_files_and_rules():
    assert set(get_args(KindName)) == KINDS.keys() == FILES.keys() == RULES.keys()
    for kind in KINDS.values():
        assert kind.shape_keys.keys() <= DraftSettings.model_fields.keys()
        assert all(map(kind.takes, kind.shape_keys))
        assert kind.derive_config or kind.part_of_target


@pytest.mark.parametrize("name", ["LlamaForCausalLMEagle3", "Qwen3DSparkModel", "DFlashDraftModel"])
def test_an_unknown_head_is_refused_by_name_even_with_its_targets_mtp_entry(tmp_path, name):
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": [name], "num_nextn_predict_layers": 1})
    )
    with pytest.raises(UserError, match=f"it is a {name}, not an EAGLE-3, DSpark or DFlash2 head"):
        head_kind(tmp_path)
