"""What the host's threads spend on a byte of features or weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostCosts:
    """The CPU seconds that one thread takes for a byte of features or weights, with no wait for a disk."""

    read: float  # from a file into memory that is used again
    feed: float  # from shards into packs, verified
    whole: float  # from shards into new memory, verified and scanned, as an evaluation reads them
    copy: float  # from a window in memory into packs
    write: float  # from a back end into shards, scanned and hashed


# As `make bench-host` measured them: see docs/gpu.md.
HOST_COSTS = HostCosts(read=0.09e-9, feed=0.17e-9, whole=0.22e-9, copy=0.11e-9, write=0.43e-9)
