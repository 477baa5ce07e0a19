"""The checksum by which a fine-tune knows the head that it started from, wherever that lies."""

from eagle3_mla.model.head_files.eagle_and_mtp import is_targets_own
from eagle3_mla.model.storage.checksums.head import head_checksum
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.run_record import head_in


def starting_checksum(draft: DraftSettings) -> str | None:
    """Return a checksum of the config and tensors at `draft.init_from`, or None if it names no files."""
    if not draft.init_from or is_targets_own(draft.init_from):
        return None
    return head_checksum(head_in(draft.init_from))
