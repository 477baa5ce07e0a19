"""The checksums of a head.

Its weights file carries those of its tensors and of its config in its metadata, which engines ignore. So
they travel with it, to the Hub too. A run also records the checksums of the files of `head/` and of each
checkpoint.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.checksums import CHANGED, Checksum, verify_files
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import StoredFormat, fingerprint
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile
from eagle3_mla.model.storage.tensor_files import WEIGHTS, DamagedWeights, TensorFiles, config_file
from eagle3_mla.recipe.run_record import is_checkpoint
from eagle3_mla.recipe.schema import RunFolder

# Kept beside the checkpoints, since `head/` holds only what an engine loads.
EXPORT_RECORD = StoredFormat("eagle3-mla export record", 1, checked=True)
WEIGHTS_OF = {"config.json": WEIGHTS, mistral.PARAMS: mistral.WEIGHTS}  # by a head's config file
HEAD_FILES = (*WEIGHTS_OF, *WEIGHTS_OF.values())
_TENSORS = "eagle3_mla_tensors_checksum"
_CONFIG = "eagle3_mla_config_checksum"
TARGET_KEY = "eagle3_mla_target"  # see model/target_fingerprint.py
OUR_METADATA_KEYS = ("format", _TENSORS, _CONFIG, TARGET_KEY)


class EditedConfig(Damaged):
    """A head's config has changed since it was written. Outside a run that may be on purpose."""


def save_checked(
    tensors: dict[str, Tensor], config: Mapping[str, Any], path: Path, trained_for: str | None = None
) -> None:
    """Write the weights of a head with this config. `trained_for` is its target's fingerprint."""
    metadata = {"format": "pt", _CONFIG: fingerprint(config), _TENSORS: fingerprint(None)}
    metadata |= {TARGET_KEY: trained_for} if trained_for else {}
    save_file(tensors, path, metadata)
    written = SafetensorsFile(path)
    written.replace_metadata(metadata | {_TENSORS: written.checksum()})


def head_checksum(head: str | Path) -> str:
    """Return the checksum of a head's config and tensors, by which reports and fine-tunes name it."""
    files = ModelFiles(head)
    weights = TensorFiles.of(files)
    tensors = [weights.open(name).checksum() for name in weights.names if files.find(name)]
    return fingerprint([files.json(config_file(files)), tensors])


def head_metadata(head: str | Path) -> Mapping[str, str]:
    """Return the metadata of a head's weights file. A head in shards has none of ours."""
    files = ModelFiles(head)
    name = WEIGHTS_OF[config_file(files)]
    return TensorFiles.of(files).open(name).metadata if files.find(name) else {}


def was_written_with(head: str | Path, config: Mapping[str, Any]) -> bool:
    """Return whether the head's weights carry the checksum of this config."""
    return head_metadata(head).get(_CONFIG) == fingerprint(config)


def verify_head(head: str | Path) -> bool:
    """Verify a head, and return whether it has checksums. A failure raises `Damaged`."""
    files = ModelFiles(head)
    if files.folder and (record := _run_record(files.folder.resolve())):
        verify_files(files.folder, *record)
        return True
    config = config_file(files)
    if (path := files.find(WEIGHTS_OF[config])) is None:
        return False  # shards, which we do not write
    try:
        weights = SafetensorsFile(path)
    except UserError as error:
        raise DamagedWeights(str(error)) from error
    if weights.metadata.get(_TENSORS) not in (
        None,
        weights.checksum() if _TENSORS in weights.metadata else None,
    ):
        raise Damaged(path, CHANGED, "Fetch or export the head again.")
    if weights.metadata.get(_CONFIG) not in (None, fingerprint(files.json(config))):
        raise EditedConfig(
            files.require(config), CHANGED, "Unless you edited it, fetch or export the head again."
        )
    return _TENSORS in weights.metadata


def _run_record(folder: Path) -> tuple[Mapping[str, Checksum], str] | None:
    """Return a run's checksums of its checkpoint or `head/`, and what to do if they fail."""
    run = RunFolder(folder.parent)
    with suppress(UserError, LookupError, TypeError, AttributeError):  # the head's own checksums remain
        if is_checkpoint(folder):
            listed = CHECKPOINT.read(folder)["checksums"]
            return {name: listed[name] for name in HEAD_FILES if name in listed}, "Use another checkpoint."
        if folder == run.head_dir:
            advice = (
                f"`eagle3-mla verify {run.path} --repair` writes it again. To edit a head, copy it first."
            )
            return dict(EXPORT_RECORD.read(run.checkpoints_dir)["head"]["checksums"]), advice
    return None
