"""Version 1 of every format knows a weight file by a sample of its bytes, with which today's digest begins.

Shards are stamped with these digests and answers are keyed by them, so what has the short ones keeps them.
"""

from eagle3_mla.manifest import fingerprint
from eagle3_mla.staleness import Digests


def known_forms(digests: Digests) -> list[Digests]:
    """Return each form in which stored data may name these weights, with the current one first."""
    return [digests, {file: digest.partition("-")[0] for file, digest in digests.items()}]


def model_fingerprint(digests: Digests, recorded: str | None) -> str:
    """Return the `recorded` fingerprint if it is one of these weights, and else their current one."""
    fingerprints = [fingerprint(form) for form in known_forms(digests)]
    return next((each for each in fingerprints if each == recorded), fingerprints[0])
