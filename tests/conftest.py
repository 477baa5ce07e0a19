import functools
import gc
import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.tiny_targets import save_tiny_target

# Test models are tiny and tests run side by side: more threads only get in each other's way.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A script's background job starts with Ctrl-C ignored. Tests that send one would then fail or wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Most tests expect a CPU's results, so a GPU is visible only if `-m` selects `gpu` or `kernels`."""
    if not re.search(r"(?<!not )(gpu|kernels)", config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """A test that uses the tiny training job is an integration test."""
    for item in items:
        if "job_recipe" in item.fixturenames:
            item.add_marker(pytest.mark.integration)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Neither the user's kernel verdicts nor their measured rates take part, and tests leave none there."""
    os.environ["EAGLE3_MLA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Otherwise each garbage collection walks all that is imported and cached, for a third of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_curves():
    """Drawing `curves.png` takes half as long as a tiny run. `Job.run(curves=True)` still draws it."""
    with mock.patch("eagle3_mla.train.tracking.trackers.draw_curves", lambda *_: None):
        yield


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """`tiny_target(family)` is the folder of a tiny random target. Tests share it: copy before changing."""
    return functools.cache(lambda family="v3": save_tiny_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the third-party material in ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def job_recipe(tiny_target, tmp_path_factory):
    # Imported late: Triton must not load before `pytest_configure`, and kernels' tests need no pipeline.
    from tests.fixtures.jobs import write_job_recipe

    return write_job_recipe(tiny_target(), tmp_path_factory.mktemp("job"))


@pytest.fixture
def job(job_recipe, tmp_path):
    from tests.fixtures.jobs import Job

    return Job(job_recipe, tmp_path / "run")


@pytest.fixture(scope="session")
def unbroken(job_recipe, tmp_path_factory):
    """The finished job, from one process. Tests share it: copy before changing."""
    from tests.fixtures.jobs import Job

    return Job(job_recipe, tmp_path_factory.mktemp("unbroken") / "run").run()
