"""Whatever happens to a stored file, a run names it or ends with the head that it would have had."""

import itertools
import random
import shutil

import pytest

from eagle3_mla.cli import api
from eagle3_mla.errors import UserError
from tests.fixtures.damage import FAULTS, contents
from tests.fixtures.faults import stop_at
from tests.fixtures.jobs import Job

pytestmark = pytest.mark.slow
SETTINGS = (
    "data.regenerate.backend=local",
    "data.regenerate.temperature=0",
    "data.regenerate.max_new_tokens=12",
    "data.regenerate.batch_size=1",
    "capture.shard_tokens=150",
)
# Each kind of stored file, and whether the run had finished when the fault came.
KINDS = [
    ("run/answers/*", False),
    ("store/shared-answers/*", False),
    ("run/tokens/*", False),
    ("store/*.safetensors", False),
    ("store/*.json*", False),
    ("store/[cs][he]*/**/*", False),  # the selections, and the records of the capture check
    ("run/checkpoints/step-*/*", False),
    ("run/*.json*", False),
    ("run/checkpoints/**/*", True),
    ("run/head/*", True),
]
CASES = list(itertools.product(KINDS, FAULTS, range(4)))


@pytest.fixture(scope="module")
def states(job_recipe, tmp_path_factory):
    """A job, a copy of its files when it was stopped, and one when it had finished."""
    root = tmp_path_factory.mktemp("faults")
    job = Job(job_recipe, root / "work/run", (*SETTINGS, f"capture.dir={root / 'work/store'}"))
    stop_at(job, 3)
    stopped = shutil.copytree(root / "work", root / "stopped")
    return job.run(), stopped, shutil.copytree(root / "work", root / "finished")


def attempt(action, victims):
    """Whether it succeeded. If not, it must have named a damaged file or its folder."""
    try:
        action()
    except UserError as error:
        names = [name for path in victims for name in (path.name, path.parent.name)]
        assert any(name in str(error) for name in names if name not in ("run", "store")), error
        return False
    return True


@pytest.mark.parametrize(("kind", "fault", "seed"), CASES, ids=str)
def test_a_fault_is_named_or_changes_nothing(states, tmp_path, kind, fault, seed):
    (job, stopped, finished), (pattern, has_finished) = states, kind
    work, rng = job.folder.parent, random.Random(f"{kind} {fault} {seed}")
    shutil.rmtree(work)
    shutil.copytree(finished if has_finished else stopped, work)
    files = sorted(path for path, content in contents(work).items() if content)
    of_kind = sorted({*work.glob(pattern)} & {*files})
    victim = rng.choice(of_kind)
    victims = [victim, FAULTS[fault](victim, of_kind if len(of_kind) > 1 else files, rng) or victim]
    expected = {path.name: content for path, content in contents(finished / "run/head").items()}

    def assert_the_same_head(folder):
        assert {name: (folder / name).read_bytes() for name in expected} == expected

    def export():
        api.export(job.folder / "head", tmp_path / "out", target=job.recipe.target.model, dtype="float32")

    if has_finished and attempt(export, victims):
        assert_the_same_head(tmp_path / "out")
    if seed % 2:
        attempt(lambda: api.verify(job.folder, repair=True), victims)
    if attempt(job.run, victims):
        assert_the_same_head(job.folder / "head")
