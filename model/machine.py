"""What this machine has for one rank: its device, its memory and its disks."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from eagle3_mla.launch import Launch
from eagle3_mla.model.devices import has_gpu

# For cgroups of version 2 and of version 1, by how /proc/self/cgroup names their controllers: the mount
# point, the file with the limit, and the counter of memory in use, which leaves out the page cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
USABLE = 0.9  # of the free memory; the rest is for fragmentation and the libraries' own buffers


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank. Without a GPU, both come out of the host's memory."""

    device: float = 0.0
    host: float = 0.0

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.device + other.device, self.host + other.host)


NO_MEMORY = Memory()


@dataclass(frozen=True)
class Machine:
    """The bytes that are free for one rank. `gpu` is None if it has no GPU."""

    gpu: float | None
    host: float
    ranks: int = 1  # that share the node's disk, and one copy of a streamed target's weights

    @classmethod
    def here(cls, device: torch.device) -> "Machine":
        host = free_host_memory() / Launch.from_environment().local_ranks
        if device.type != "cuda":
            return cls(None, host)
        torch.cuda.empty_cache()
        return cls(torch.cuda.mem_get_info(device)[0], host)

    def without(self, taken: Memory) -> "Machine":
        gpu = None if self.gpu is None else self.gpu - taken.device / USABLE
        return Machine(gpu, self.host - taken.host / USABLE, self.ranks)

    def holds(self, need: Memory) -> bool:
        return self.host_left(need) >= 0 and (self.gpu is None or need.device <= USABLE * self.gpu)

    def host_left(self, need: Memory) -> float:
        """Return the usable bytes of host memory that remain beside `need`."""
        return USABLE * self.host - need.host - (need.device if self.gpu is None else 0)


def rank_count() -> int:
    return Launch.from_environment().ranks


def rank_device() -> torch.device:
    """Return this rank's device.

    Capture runs before there is a process group, so the launcher's variables say which GPU is ours.
    """
    launch = Launch.from_environment()
    if launch.cpu_only or not has_gpu():
        return torch.device("cpu")
    if launch.local_rank is not None:
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free


def same_disk(one: Path, other: Path) -> bool:
    return _existing(one).stat().st_dev == _existing(other).stat().st_dev


def _existing(folder: Path) -> Path:
    """Return the folder, or its nearest parent that exists."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def free_host_memory(system: Path = Path("/")) -> float:
    """Return the system's free memory, or less if a container or a Slurm job has a limit of its own."""
    room = [float(psutil.virtual_memory().available)]
    for folder, limit_file, used_key in _memory_groups(system):
        with suppress(OSError, ValueError, KeyError):  # the limit may be "max"
            counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            room.append(float((folder / limit_file).read_text()) - float(counters[used_key]))
    return min(room)


def _memory_groups(system: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield this process's cgroups and those above them, each with where it keeps its limit and its use."""
    with suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in _CGROUPS:
                mount, limit_file, used_key = _CGROUPS[controllers]
                own = Path(group.lstrip("/"))
                yield from ((system / mount / part, limit_file, used_key) for part in (own, *own.parents))
