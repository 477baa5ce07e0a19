"""The ranks of one machine, which exchange a target's weights so that each byte is read once.

Weights travel through a process group of the node's own, which needs no default group and leaves training's
alone. A collective can be neither interrupted nor withdrawn, and it times out. So the ranks do all their
waiting on a local socket, where a rank that leaves or dies is noticed at once, and they start a collective
only when every one has said that it is ready for it.

Once a rank has left, the others each work alone for the rest of the process.
"""

import atexit
import functools
import json
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from eagle3_mla.console import warn, warn_here
from eagle3_mla.launch import Launch
from eagle3_mla.manifest import fingerprint

JOIN_SECONDS = 300
_POLL_SECONDS = 0.02
_TIMEOUT = timedelta(minutes=3)  # of a collective, which only a rank that dies within it can hold up


class _Link:
    """A connection between the node's first rank and another. A message is a line of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")

    def send(self, message: Any) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection is closed")
        return json.loads(line)

    def close(self) -> None:
        """Close the connection. This wakes whoever waits on it, at either end."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()


class Node:
    """One rank's view of its node. All ranks make the same calls in the same order, one at a time."""

    def __init__(self, rank: int = 0, size: int = 1, links: Sequence[socket.socket] = ()) -> None:
        """Join the node.

        The first rank has `links` to all others, in their order. Each other rank has one to the first.
        """
        self.rank = rank
        self.size = size
        self.is_shared = bool(links)
        self._links = list(map(_Link, links))
        self._group: Any = None
        self._in_collective = threading.Lock()

    def gather(self, value: Any) -> list[Any]:
        """Return the value of every rank, or only this rank's if it is alone. The wait has no limit."""
        if not self.is_shared:
            return [value]
        try:
            if self.rank:
                self._links[0].send(value)
                return self._links[0].receive()
            values = [value, *(link.receive() for link in self._links)]
            for link in self._links:
                link.send(values)
            return values
        except (OSError, ValueError):  # a link that another thread has closed raises ValueError
            self._continue_alone("Another rank of this node has stopped", warn)  # which says why itself
            return [value]

    def exchange(self, parts: Sequence[Tensor]) -> bool:
        """Fill each of the `parts` from the rank of its number, and return whether that succeeded."""
        if self.is_shared and self._group is None:
            self._open_group(parts[0].device)
        sizes = [len(part) for part in parts]
        if any(other != sizes for other in self.gather(sizes)):
            self._continue_alone("The ranks of this node have different weights")
        try:
            with self._in_collective:
                if not self.is_shared:
                    return False
                for work in [self._group.broadcast(part, rank) for rank, part in enumerate(parts)]:
                    work.wait(_TIMEOUT)  # given a limit, NCCL too holds this thread until the data is there
        except RuntimeError as error:
            self._continue_alone(f"The ranks of this node could not exchange weights ({error})")
            return False
        return True

    def leave(self) -> None:
        """Stop taking part, and wake every rank that waits for this one. Any thread may call this."""
        self.is_shared = False
        for link in self._links:
            link.close()
        with self._in_collective:
            if self._group is not None:
                self._group.abort()
            self._group = None

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _open_group(self, device: torch.device) -> None:
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        file = str(Path(tempfile.gettempdir()) / f"eagle3-mla-{uuid.uuid4().hex}")
        files, gpus = zip(*self.gather([file, gpu]), strict=True)
        if not self.is_shared:
            return
        store = dist.FileStore(files[0], self.size)
        store.set_timeout(_TIMEOUT)
        # NCCL refuses ranks that share a GPU.
        new_group = _nccl_group if gpu and len(set(gpus)) == self.size else _gloo_group
        try:
            self._group = new_group(store, self.rank, self.size)
        except RuntimeError as error:
            self._continue_alone(f"The ranks of this node could not connect ({error})")

    def _continue_alone(self, reason: str, tell: Callable[[str], None] = warn_here) -> None:
        if self.is_shared:
            tell(f"{reason}, so this rank goes on alone.")
        self.leave()


def _nccl_group(store: dist.Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)  # not behind the layers' kernels
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _gloo_group(store: dist.Store, rank: int, size: int) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _TIMEOUT
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


@functools.cache
def join_node(launch: Launch) -> Node:
    """Wait for the launcher's other ranks on this machine. Later calls return the same node."""
    if launch.local_ranks == 1 or launch.local_rank is None:
        return Node()
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    identity = [os.getuid(), launch.rank - launch.local_rank, *map(os.environ.get, names)]
    # TMPDIR may differ between ranks, and may be longer than the 100 bytes of a socket's path.
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(folder) / f"eagle3-mla-{fingerprint(identity)}"
    try:
        links = (
            [_connect(path, launch.local_rank)] if launch.local_rank else _accept(path, launch.local_ranks)
        )
    except OSError as error:
        warn_here(f"The ranks of this node did not meet at {path} ({error}), so this rank goes on alone.")
        return Node()
    node = Node(launch.local_rank, launch.local_ranks, links)
    atexit.register(node.leave)  # a group's threads must end while Python still runs
    return node


def _accept(path: Path, size: int) -> list[socket.socket]:
    links: dict[bytes, socket.socket] = {}
    path.unlink(missing_ok=True)  # that of a launch that was killed
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            path.chmod(0o600)
            listener.listen(size)
            listener.settimeout(JOIN_SECONDS)
            while len(links) < size - 1:
                link, _ = listener.accept()
                links[link.recv(1)] = link
        finally:
            path.unlink()
    return [links[rank] for rank in sorted(links)]


def _connect(path: Path, rank: int) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, ConnectionRefusedError), socket.socket(socket.AF_UNIX) as link:
            if path.stat().st_uid != os.getuid():
                raise PermissionError("it is another user's")
            link.connect(str(path))
            link.sendall(bytes([rank]))
            return link.dup()
        time.sleep(_POLL_SECONDS)
    raise TimeoutError("timed out")
