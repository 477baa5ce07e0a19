"""Entering and leaving a capture together with the other ranks of the node."""

from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.model.target.streaming.rendezvous import current_node, rendezvous
from eagle3_mla.model.target.streaming.weight_cache import WEIGHT_CACHE
from eagle3_mla.model.target.streaming.weight_pass import serve_passes


@contextmanager
def node_capture(job: Job) -> Iterator[None]:
    """Let the ranks of a node share the reading of a streamed target. All ranks enter at the same point.

    In the block each may open a back end, and call its `run` any number of times or never. It must not wait
    for another rank there, except through `serve_other_ranks`. At the end of the block a rank serves the
    others with its parts of the weights, until all are done.
    """
    if job.recipe.capture.backend not in ("auto", "streamed"):
        yield
        return
    with rendezvous(job.device) as node:
        yield
        serve_passes(node, job.target, job.device, until_done=True)
    if job.recipe.capture.mode == "stored":  # no further window follows
        release_weight_cache()


def serve_other_ranks(job: Job) -> None:
    """Let the other ranks make their next pass over the weights, for which this one has no samples."""
    serve_passes(current_node(), job.target, job.device, until_done=False)


def release_weight_cache() -> None:
    """Free the host memory in which this rank keeps weights from one window to the next."""
    WEIGHT_CACHE.clear()
