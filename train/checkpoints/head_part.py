"""Verifying a head, and writing a run's own again from its checkpoint."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from eagle3_mla.atomic import atomic_file
from eagle3_mla.checksums import Part, file_checksum, size_of
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.head_files.eagle3_layer_ids import VERSION_KEY
from eagle3_mla.model.head_files.folder import load_head, save_head
from eagle3_mla.model.storage.checksums.head import (
    EXPORT_RECORD,
    HEAD_FILES,
    WEIGHTS_OF,
    save_checked,
    verify_head,
)
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.tensor_files import TensorFiles, config_file
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.schema import RunFolder


def head_part(folder: Path) -> Part:
    run = RunFolder(folder.resolve().parent)

    def check() -> bool:
        verified = verify_head(folder)
        stored = TensorFiles.of(files := ModelFiles(folder))
        files.json(config_file(files))
        for name in stored.names:
            stored.open(name)
        return verified

    belongs_to_run = folder.resolve() == run.head_dir and EXPORT_RECORD.path(run.checkpoints_dir).exists()
    size = size_of(folder / name for name in HEAD_FILES)
    return Part(
        folder,
        size,
        check,
        partial(_export_again, run) if belongs_to_run else None,
        partial(_add_checksums, folder),
    )


def _export_again(run: RunFolder) -> str:
    record = EXPORT_RECORD.read(run.checkpoints_dir)["head"]
    origin = find_origin(str(run.path))
    if not origin or origin.untrained:
        raise UserError("The recipe's next launch writes it again.")
    source = run.checkpoints_dir / record["checkpoint"]
    target = TargetSpec.of_head(run.head_dir).open()
    dtype = DTYPES[record["dtype"]]
    if not source.is_dir():
        raise UserError(
            f"Its checkpoint, {source}, is gone. The recipe's next launch exports the best that is left."
        )
    save_head(load_head(source, target, experts_dtype=dtype), run.head_dir, target, dtype)
    checksums = {name: file_checksum(run.head_dir / name) for name in record["checksums"]}
    EXPORT_RECORD.write(run.checkpoints_dir, {"head": record | {"checksums": checksums}})
    return f"exported again from {source.name}"


def _add_checksums(folder: Path) -> None:
    name = config_file(files := ModelFiles(folder))
    if VERSION_KEY not in (config := files.json(name)) or not files.on_disk(WEIGHTS_OF[name]):
        raise UserError("Another program wrote it, so it is left as it is. An export of it has checksums.")
    with atomic_file(folder / WEIGHTS_OF[name]) as scratch:
        save_checked(load_file(folder / WEIGHTS_OF[name]), config, scratch)
