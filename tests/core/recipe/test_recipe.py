from pathlib import Path

import pytest

from eagle3_mla.errors import UserError
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.docs_page import reference
from eagle3_mla.recipe.loading import flatten, schema_defaults

MINIMAL = "output_dir: out\ntarget:\n  model: a/b\ndata:\n  path: rows.jsonl\n"


def test_overrides_take_the_type_of_their_key():
    overrides = [
        "train.learning_rate=1e-4",
        "draft.aux_layers=[2, 5, 9]",
        "draft.vocab_size=full",
        "train.steps=7",
    ]
    overrides += [
        "output_dir=runs/a #1: b",
        "target.model=010",
        "draft.fc_norm=false",
        "draft.init_from=null",
    ]
    recipe = load_recipe("quickstart", overrides)
    assert (recipe.train.learning_rate, recipe.train.steps) == (1e-4, 7)
    assert (recipe.draft.aux_layers, recipe.draft.vocab_size) == ((2, 5, 9), "full")
    assert (recipe.draft.fc_norm, recipe.draft.init_from) == (False, None)
    assert (str(recipe.output_dir), recipe.target.model) == ("runs/a #1: b", "010")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = (
        MINIMAL.replace("out\n", "läufe\n") + "\ntrain:\n  learning_rate: 1e-4\ndraft:\n  # vocab_size: 100\n"
    )
    (tmp_path / "r.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (str(recipe.output_dir), recipe.train.learning_rate, recipe.draft.vocab_size) == (
        "läufe",
        1e-4,
        "auto",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", r"train\.stpes is not a recipe key\. Did you mean train\.steps\?"),
        ("ttt_steps=3", r"Did you mean train\.ttt_steps\?"),
        ("trian.steps=3", r"Did you mean train\?"),
        ("draft.vocab_size=0", r"draft\.vocab_size is '0'"),
        ("draft.vocab_size=-1", r"draft\.vocab_size is '-1'"),
        ("train.steps=many", r"train\.steps is 'many', but should be a valid integer"),
        ("train.learning_rate=nan", "finite"),
        ("train=3", "section"),
        ("capture.passes=2", "passes only with mode=rolling"),
        ("train.steps", "key=value"),
        ("output_dir.x=1", "is a value"),
        ("draft.aux_layers=[2,", "not valid YAML"),
    ],
)
def test_a_wrong_override_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "mapping"),
        ("output_dir: out\n", "target: must be given"),
        (MINIMAL + "output_dir: other\n", "line 6 .* output_dir is given twice"),
        (MINIMAL + "seed: &a [*a]\n", "aliases written out"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "aliases"),
        (MINIMAL + "seed: 1:30\n", "seed is '1:30'"),
        (MINIMAL + "seed: yes\n", "seed is True"),
        (MINIMAL + "train:\n\tsteps: 1\n", "line 7"),
        (MINIMAL + "seed: !!python/name:os.getcwd\n", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_a_leading_zero_is_no_octal_and_an_empty_section_has_its_defaults(tmp_path):
    text = MINIMAL + "  template_options:\n  regenerate:\nseed: 010\ntrain:\n  tracking:\n"
    (tmp_path / "empty.yaml").write_text(text)
    (tmp_path / "plain.yaml").write_text(MINIMAL + "seed: 10\n")
    assert load_recipe(tmp_path / "empty.yaml") == load_recipe(tmp_path / "plain.yaml")


def test_a_missing_recipe_lists_the_shipped_ones():
    with pytest.raises(UserError, match="Did you mean quickstart"):
        load_recipe("quikstart")


def test_the_reference_in_the_docs_is_that_of_the_schema():
    assert (Path(__file__).parents[3] / "docs/recipes.md").read_text() == reference(), "run `make docs`"


@pytest.mark.parametrize("name", ["quickstart", "kimi-k2.5"])
def test_null_returns_every_key_to_its_default(name):
    rolling = {"capture.mode", "capture.disk_gb", "capture.passes"}  # these need each other
    for key, default in schema_defaults().items():
        if key != "data.path":
            unset = [f"{each}=null" for each in (rolling if key in rolling else [key])]
            assert flatten(load_recipe(name, unset).model_dump(mode="json"))[key] == default, key


def test_null_keeps_its_meaning_inside_a_mapping_and_cannot_unset_a_required_key():
    recipe = load_recipe("quickstart", ["data.regenerate.extra_body.seed=null"])
    assert recipe.data.regenerate.extra_body == {"seed": None}
    with pytest.raises(UserError, match=r"target\.model: must be given"):
        load_recipe("quickstart", ["target.model=null"])


def test_another_kind_unsets_the_files_keys_that_it_does_not_take_and_no_override():
    block = load_recipe("quickstart", ["draft.kind=dspark"])
    assert (block.draft.vocab_size, block.train.batch_labels) == ("auto", 1024)
    assert "ttt_steps" not in block.train.model_fields_set
    eagle = load_recipe("quickstart-dspark", ["draft.kind=eagle"])
    assert (eagle.draft.aux_layers, eagle.draft.layers) == (None, 1)
    assert not load_recipe("deepseek-v3-mtp", ["draft.kind=eagle3"]).draft.freeze_experts
    assert load_recipe("quickstart", ["train.ttt_steps=2", "draft.kind=dspark"]).train.ttt_steps == 2
    assert load_recipe("quickstart", ["draft.kind=eagle3"]).draft.vocab_size == 8192
