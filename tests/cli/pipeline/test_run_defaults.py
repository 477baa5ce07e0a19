"""A run resumes with the command that started it, whatever a later release changes."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from eagle3_mla.cli.api import Recipe, UserError, run_stage
from eagle3_mla.cli.pipeline.run_defaults import DEFAULTS, load_recipe, require_recorded_defaults
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.recipe import loading
from eagle3_mla.recipe.train import TrainSettings
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.small_recipes import files

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """`ship(name, **sections)` stands for a release with this shipped recipe."""
    folder = tmp_path / "package" / "recipes"
    shutil.copytree(loading.shipped_folder(), folder, ignore=shutil.ignore_patterns("samples", "__pycache__"))
    monkeypatch.setattr(loading, "shipped_folder", lambda: folder)

    def write(name, **sections):
        settings = {"output_dir": "run", "target": {"model": "a/b"}, "data": {"path": "a/c"}} | sections
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return folder / f"{name}.yaml"

    return write


@pytest.fixture
def command(tiny_target):
    write_conversations(Path("rows.jsonl"), 6)
    given = [f"target.model={tiny_target()}", "data.path=rows.jsonl", "capture.max_perplexity=1e9"]
    return [*given, "output_dir=run", "train.steps=2", "train.save_every=1", "train.start=random"]


@pytest.fixture
def change_default():
    """Changes a default of `train`, as a later release would."""
    before = {}

    def rebuild(defaults):
        for name, value in defaults.items():
            TrainSettings.model_fields[name].default = value
        TrainSettings.model_rebuild(force=True)
        Recipe.model_rebuild(force=True)

    def change(name, value):
        before.setdefault(name, TrainSettings.model_fields[name].default)
        rebuild({name: value})

    yield change
    rebuild(before)


def test_a_run_resumes_after_its_recipe_and_a_default_have_changed(
    ship, command, change_default, monkeypatch, capsys
):
    rolling = {"mode": "rolling", "disk_gb": 1, "passes": 2}
    ship("big", capture=rolling, data={"max_length": 300}, train={"batch_labels": 16})
    run_stage(begun := load_recipe("big", command), "train")
    weights = Path("run/head/model.safetensors").read_bytes()
    shutil.rmtree("run/head")
    shutil.rmtree("run/checkpoints/step-00000002")

    ship("big", capture={"mode": "online"}, data={"max_length": 20}, train={"loss": "lk_hybrid"})
    change_default("step_decay", 0.5)
    new = load_recipe("big", [*command, "output_dir=new"])
    assert (new.capture.mode, new.train.step_decay) == ("online", 0.5)
    capsys.readouterr()
    resumed = load_recipe("big", command)
    assert resumed.model_dump() == begun.model_dump()
    assert "step_decay" not in resumed.train.model_fields_set
    assert resumed.changed({"seed": 1}).train.step_decay == 0.8
    run_stage(resumed, "train", overwrite=True)
    said = " ".join(capsys.readouterr().out.split())
    assert "resuming after step 1" in said and said.count("capture.mode=rolling") == 1
    assert Path("run/head/model.safetensors").read_bytes() == weights

    # An override that only the run's own recipe allows, and recipes that a program made without the record.
    assert load_recipe("big", [*command, "capture.passes=3"]).capture.passes == 3
    monkeypatch.setattr(ResidentBackend, "run", lambda *_: pytest.fail("the features were captured again"))
    built = Recipe.model_validate(begun.model_dump(exclude_unset=True))
    for recipe in (new.model_copy(update={"output_dir": Path("run")}), built):
        with pytest.raises(UserError, match="other defaults"):
            require_recorded_defaults(recipe)
        run_stage(recipe, "train")
        assert "Training has already finished" in capsys.readouterr().out


def test_what_the_user_gives_is_read_afresh(ship, command):
    ship("big", data={"max_length": 300, "speakers": {"a": "user"}})
    run_stage(load_recipe("big", [*command, "data.max_rows=4", "hub.repo=a/b"]), "prepare")
    path = ship("big", data={"max_length": 20}, target={"trust_remote_code": True})

    again = load_recipe("big", [*command, "data.speakers.b=tool"])
    assert (again.data.max_rows, again.hub.repo, again.data.max_length) == (None, None, 300)
    assert again.data.speakers == {"a": "user", "b": "tool"} and again.target.trust_remote_code
    assert load_recipe("big", [*command, "data.max_length=50"]).data.max_length == 50
    assert load_recipe(path, command).data.max_length == 300
    assert load_recipe(shutil.copy(path, "big.yaml"), command).data.max_length == 20
    assert load_recipe("quickstart", command).data.max_length == 512


def test_a_record_cannot_run_code_or_send_data(command):
    run_stage(load_recipe("quickstart", command), "prepare")
    record = DEFAULTS.read(Path("run/defaults"))
    unsafe = {"target.trust_remote_code": True, "hub.repo": "a/b", "train.tracking": {"wandb": True}}
    unsafe |= {"data.regenerate.url": "http://127.0.0.1:1", "train.removed_since": 1}
    expected = load_recipe("quickstart", command).model_dump()
    record["schema"] |= unsafe
    record["recipes"]["quickstart"] |= unsafe
    DEFAULTS.write(Path("run/defaults"), record)
    assert load_recipe("quickstart", command).model_dump() == expected


def test_a_launch_that_stored_nothing_keeps_nothing(ship, command):
    ship("big", data={"max_length": 1})
    with pytest.raises(UserError, match="nothing to supervise"):
        run_stage(load_recipe("big", command), "prepare")
    ship("big", data={"max_length": 300})
    assert load_recipe("big", command).data.max_length == 300


def stored_run(archive, parts, **stored):
    """Parts of an earlier release's run, as it would have stored them with other `data` settings."""
    with tarfile.open(Path(__file__).parents[2] / "stored" / archive) as file:
        file.extractall("stored", filter="data")
    Path("run").mkdir()
    for part in parts:
        shutil.move(f"stored/eagle3/{part}", "run")
    if stored:
        manifest = json.loads(Path("run/tokens/manifest.json").read_text())
        manifest["details"]["inputs"] |= {f"data.{key}": value for key, value in stored.items()}
        Path("run/tokens/manifest.json").write_text(json.dumps(manifest))


KIMI = {"held_out": 0.0005, "template_options": {"thinking": False}}
SHORT = KIMI | {"max_length": 4096, "samples_per_conversation": 4}
LONG = KIMI | {"max_length": 32768, "samples_per_conversation": 64}


@pytest.mark.parametrize(
    ("archive", "stored", "given", "expected"),
    [
        ("1.tar.xz", SHORT, [], (4096, False, 32768)),
        ("4.tar.xz", SHORT, [], (4096, False, 32768)),  # the later release made the tokens again
        ("4.tar.xz", LONG, [], (32768, True, 98304)),
        ("1.tar.xz", {}, [], (4096, False, 32768)),  # only answers
        ("4.tar.xz", {}, [], (32768, True, 98304)),
        ("4.tar.xz", SHORT, ["data.max_length=4096", "data.samples_per_conversation=4"], (4096, True, 98304)),
    ],
)
def test_a_run_without_a_record_gets_the_recipe_of_its_release(ship, archive, stored, given, expected):
    stored_run(archive, ["tokens"] if stored else ["answers"], **stored)
    ship("kimi-k2.5", capture={"mode": "online"}, data={"path": "mine.jsonl", "max_length": 9})
    recipe = load_recipe("kimi-k2.5", given)
    capture = recipe.capture
    assert (recipe.data.max_length, capture.whole_conversations, capture.shard_tokens) == expected
    assert (capture.mode, capture.disk_gb, recipe.data.path) == ("rolling", 1000, "mine.jsonl")


def test_a_released_run_goes_on_reading_and_answering_its_rows_as_it_did():
    stored_run("4.tar.xz", ["tokens"], **LONG)
    recipe = load_recipe("kimi-k2.5", ["output_dir=run"])
    assert recipe.serving.temperature == 0  # as its checkpoints were measured, whatever its logs say
    data = recipe.data
    assert (data.template_options, data.row_modes) == ({"thinking": False}, False)
    assert (data.copies, data.join_results, data.images) == ("keep", False, "drop")
    assert (data.regenerate.turns, data.regenerate.temperature, data.regenerate.top_p) == ("all", 0.6, 1)


def test_an_edit_of_the_shipped_file_from_before_such_a_run_stays(ship):
    stored_run("4.tar.xz", ["tokens"], **LONG | {"template_options": {"thinking": True}})
    ship("kimi-k2.5", data={"path": "a/c", "template_options": {"thinking": True}})
    data = load_recipe("kimi-k2.5").data
    assert (data.template_options, data.max_length) == ({"thinking": True}, 32768)


def test_a_users_own_file_gets_the_defaults_of_the_release(change_default):
    stored_run("1.tar.xz", ["tokens"])
    change_default("step_decay", 0.5)
    recipe = load_recipe("stored/recipe.yaml", ["output_dir=run"])
    assert (recipe.train.step_decay, recipe.capture.implausible, recipe.data.held_out) == (0.8, "warn", 0.25)


def test_a_run_does_not_write_over_its_starting_head(command):
    run_stage(load_recipe("quickstart", [*command, "draft.kind=dspark", "draft.layers=1"]), "train")
    Path("link").symlink_to("run/head")
    before = files(Path("run/head"), "[!.]*") | files(Path("run/checkpoints"))
    for start, folder in (("run", "run"), ("run/head", "run"), ("link", "run"), ("run", "run/head")):
        given = [*command, "draft.kind=dspark", f"draft.init_from={start}", f"output_dir={folder}"]
        with pytest.raises(UserError, match="would write over"):
            run_stage(load_recipe("quickstart", given), "train", overwrite=True)
        after = files(Path("run/head"), "[!.]*") | files(Path("run/checkpoints"))
        assert after == before
