"""The record of the images that a stage read. A path can stay the same while its picture changes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import atomic_file
from eagle3_mla.checksums import file_checksum, file_fault
from eagle3_mla.data.images.reader import FileNumber, ImageReader, Origin

LINKS_FILE = "image_links.jsonl"


def record_images(reader: ImageReader, folder: Path) -> dict[str, str]:
    """Write the reader's links into a stage's folder, and return the entry for its manifest."""
    with atomic_file(folder / LINKS_FILE) as scratch, scratch.open("w") as lines:
        for ((source, file), link), state in sorted(reader.links.items()):
            print(json.dumps([source, file, link, state]), file=lines)
    return {"processor": reader.use.digest, "links": file_checksum(folder / LINKS_FILE)}


def image_change(
    reader: ImageReader, origins: Mapping[FileNumber, Origin], folder: Path, entry: Mapping[str, Any]
) -> str | None:
    """Return why the same rows would now have other images or image tokens than `entry` records."""
    if reader.use.refusal:
        return f"rows with images are now dropped, since {reader.use.refusal}"
    if reader.use.digest != entry["processor"]:
        return "the image processor or target.image_options changed"
    if fault := file_fault(folder / LINKS_FILE, entry["links"]):
        return f"{folder / LINKS_FILE} {fault}"
    with (folder / LINKS_FILE).open() as lines:
        for source, file, link, state in map(json.loads, lines):
            origin = origins.get((source, file))
            if origin is None or reader.state_of(link, origin) != state:
                return "an image that the data names by its path or URL changed"
    return None
