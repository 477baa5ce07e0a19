"""Things that go wrong in a run. Each is put in place with `patch`, which is `setattr` in a forked rank."""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from eagle3_mla.cli import api
from eagle3_mla.cli.commands import train as train_commands
from eagle3_mla.cli.pipeline import stages as pipeline
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files import folder as head_files
from eagle3_mla.train import loop
from eagle3_mla.train.checkpoints import store as checkpoints
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.device_memory import Offloader
from eagle3_mla.train.parallel import one_message
from eagle3_mla.train.step.trainer import Trainer
from eagle3_mla.train.tracking.trackers import Tracking
from tests.train import jobs  # noqa: F401 (so that the fork server has it)


def together(*faults):
    for fault in faults:
        fault()


def before_step(action, steps, rank=None, patch=setattr):
    """`action(trainer, batch)` may return another batch. Steps count from 1."""
    real = Trainer.step

    def step(self, batch, number, *others):
        if number + 1 in steps and rank in (None, self.ranks.rank):
            batch = action(self, batch) or batch
        return real(self, batch, number, *others)

    patch(Trainer, "step", step)


def sigterm(*_):
    signal.raise_signal(signal.SIGTERM)


def sigint(*_):
    signal.raise_signal(signal.SIGINT)


def stop_at(job, step, fault=sigterm):
    """Run a job in this process until a signal stops it. Returns the exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        before_step(fault, [step], patch=patch.setattr)
        job.run()
    return stopped.value.code


def nan_features(_, batch):
    return replace(batch, packs=[replace(pack, aux=pack.aux * torch.nan) for pack in batch.packs])


def infinite_gradient(trainer, _):
    """The loss stays finite."""

    def spoil(gradient):
        hook.remove()
        return gradient * torch.inf

    hook = trainer.head.fc.weight.register_hook(spoil)


def nothing_supervised(_, batch):
    return replace(batch, packs=[replace(pack, weights=pack.weights * 0) for pack in batch.packs])


def park_everything(trainer, _):
    """What making room does on a GPU."""
    tensors = trainer.tensors()
    scratch = trainer.backend.scratch()
    with Offloader().offloaded(tensors, scratch):
        held = [tensor.untyped_storage() for tensor in (*tensors, *scratch)]
        assert not any(storage.nbytes() for storage in held if storage.resizable())
        state = [value for state in trainer.optimizer.optimizer.state.values() for value in state.values()]
        weights = [
            getattr(weight.detach(), "to_local", weight.detach)() for weight in trainer.head.parameters()
        ]
        sizes = [x.untyped_storage().nbytes() for x in (*state, *weights, trainer.pack_loss.teacher.inside)]
        assert not any(sizes)


def room_is_made_on_the_gpu():
    real = loop.Run.offload_trainer

    @contextmanager
    def offload_trainer(self):
        weights = sum(weight.nbytes for weight in self.trainer.optimizer.owned.values())
        before = torch.cuda.memory_allocated()
        with real(self):
            assert before - torch.cuda.memory_allocated() >= weights > 0
            yield

    loop.Run.offload_trainer = offload_trainer


def slow_preparation(seconds):
    real = pipeline.stage_tokens

    def prepare(*arguments):
        assert os.environ["RANK"] == "0" and not dist.is_initialized()
        time.sleep(seconds)
        return real(*arguments)

    pipeline.stage_tokens = prepare


def only_prepare_through_the_api():
    slow_preparation(0)
    train_commands.launch = lambda: api.run_stage(api.load_recipe(sys.argv[1], sys.argv[2:]), "prepare")


def quick_turns():
    one_message._TURN_SECONDS = 0


def full_disk():
    def save(*_):
        raise UserError("The disk is full.")

    Checkpoints.save = save


PLACES = {
    "step": (Trainer, "step"),
    "save": (Checkpoints, "save"),
    "evaluation": (loop, "measure_held_out"),
    "pruning": (checkpoints, "remove_folder"),
    "logging": (Tracking, "log"),
}


def killed_in(place, share):
    """SIGKILL once `share` of a call has run, counted in the function calls that the one before made."""
    owner, name = PLACES[place]
    real, last = getattr(owner, name), [None]

    def watched(*arguments):
        fatal, count = last[0] and int(last[0] * share), itertools.count()
        sys.setprofile(lambda *_: next(count) == fatal and signal.raise_signal(signal.SIGKILL))
        try:
            return real(*arguments)
        finally:
            sys.setprofile(None)
            last[0] = next(count)

    setattr(owner, name, watched)


def killed_in_export():
    real = head_files.write_json

    def write_json(path, content):
        if "head" in path.parent.name:
            signal.raise_signal(signal.SIGKILL)
        real(path, content)

    head_files.write_json = write_json


def stall_beyond_deepspeeds_patience(trainer, _):
    """Its group's ten minutes become one second, and the last rank is three seconds late."""
    dist.distributed_c10d._set_pg_timeout(
        timedelta(seconds=1), trainer.backend.model.optimizer.dp_process_group
    )
    time.sleep(3 * trainer.ranks.rank)
