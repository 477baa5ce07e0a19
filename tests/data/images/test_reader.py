"""What an image may be and where it may come from."""

import io
import os
import struct
import zlib
from unittest import mock

import PIL.Image
import PIL.ImageFile
import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.images.checking import MAX_IMAGE_BYTES
from eagle3_mla.data.images.fetching import fetch
from eagle3_mla.data.images.folder import stored_reference
from tests.fixtures.image_rows import asked_about, inline, new_reader, read_with
from tests.fixtures.vision_targets import picture
from tests.stand_ins.picture_server import picture_server

CAT = picture(1)
DOG = picture(2)


def saved_as(name, **options):
    PIL.Image.open(io.BytesIO(CAT.read())).save(file := io.BytesIO(), name, **options)
    return file.getvalue()


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "cat.png").write_bytes(CAT.read())
    (tmp_path / "secret.png").write_bytes(DOG.read())
    return folder


def image_at(source, folder, reader=None):
    (image,) = read_with(reader or new_reader(), asked_about(source), folder).images
    return image


@pytest.mark.parametrize("name", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_each_usual_format_is_read_whole_and_refused_when_cut_short(name, data):
    content = saved_as(name)
    bare = inline(content).partition(",")[2]
    assert [image_at(source, data).read() for source in (inline(content), bare)] == [content] * 2
    with pytest.raises(BadRow, match="unreadable image: image 1"):
        image_at(inline(content[: len(content) * 9 // 10]), data)


@pytest.mark.parametrize("content", [saved_as("TIFF"), saved_as("EPS"), b"<svg/>", b""], ids=len)
def test_other_formats_are_refused(content, data):
    with pytest.raises(BadRow, match="it is none of PNG, JPEG"):
        image_at(inline(content), data)


@pytest.mark.parametrize("side", [8001, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, data):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    content = CAT.read()[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT.read()[33:]
    with (
        mock.patch.object(PIL.ImageFile.ImageFile, "load") as load,
        pytest.raises(BadRow, match=r"image too large.*64,000,000 pixels"),
    ):
        image_at(inline(content), data)
    assert not load.called


def test_too_many_bytes_are_refused(data):
    os.truncate(data / "cat.png", MAX_IMAGE_BYTES + 1)
    for source in ("cat.png", "data:image/png;base64," + "AAAA" * (MAX_IMAGE_BYTES // 3 + 2)):
        with pytest.raises(BadRow, match=r"image too large.*32,000,000 bytes"):
            image_at(source, data)


def test_a_turned_photograph_has_its_upright_size_also_once_it_is_stored(data, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    for _ in range(2):
        image = image_at(inline(saved_as("JPEG", exif=exif)), data, new_reader(tmp_path / "images"))
        assert (image.width, image.height) == (CAT.height, CAT.width)


def test_an_image_is_stored_and_decoded_once_whoever_reads_it_and_however_it_is_given(data, tmp_path):
    first = image_at("cat.png", data, new_reader(tmp_path / "images"))
    with mock.patch.object(PIL.ImageFile.ImageFile, "load") as load:
        again = image_at(inline(CAT), data, new_reader(tmp_path / "images"))
    assert not load.called
    assert list((tmp_path / "images").iterdir()) == [first.source] == [again.source]


def test_a_path_cannot_lead_out_of_the_datas_folder_unless_the_recipe_allows_it(data, tmp_path):
    secret = tmp_path / "secret.png"
    (data / "link.png").symlink_to(secret)
    (data / "up").symlink_to(tmp_path)
    (tmp_path / "data-2").mkdir()
    (tmp_path / "data-2" / "dog.png").write_bytes(DOG.read())
    paths = ["../secret.png", "..\\secret.png", str(secret), secret.as_uri(), "link.png", "up/secret.png"]
    for path in (*paths, "../data-2/dog.png"):
        with pytest.raises(BadRow, match=r"data\.image_folders"):
            image_at(path, data)
        assert image_at(path, data, new_reader(extra_folders=[tmp_path])) == DOG
    with pytest.raises(BadRow, match="outside"):  # whether a file is there is not told either
        image_at("../absent.png", data)
    assert image_at("secret.png", data, new_reader(extra_folders=[tmp_path])) == DOG
    assert image_at(str(data / "cat.png"), data) == image_at("up/data/cat.png", data) == CAT


def test_what_is_no_plain_file_is_not_opened(data):
    os.mkfifo(data / "pipe.png")
    (data / "loop.png").symlink_to("loop.png")
    for path in ("pipe.png", ".", "a\0b", "loop.png", "x" * 300, "file://[", "cat.png/x"):
        with pytest.raises(BadRow, match=r"unreadable image|image not found"):
            image_at(path, data)


def test_a_hub_snapshot_may_link_to_its_blobs_and_nowhere_else(tmp_path, data):
    repository = tmp_path / "datasets--a--b"
    (pictures := repository / "snapshots" / "c0ffee" / "pictures").mkdir(parents=True)
    (repository / "blobs").mkdir()
    (repository / "blobs" / "1").write_bytes(CAT.read())
    (repository / "blobs" / "2").symlink_to(tmp_path / "secret.png")
    for blob in "12":
        (pictures / f"{blob}.png").symlink_to(f"../../../blobs/{blob}")
    assert image_at("pictures/1.png", pictures.parent) == CAT
    for path in ("pictures/2.png", "../../blobs/1"):
        with pytest.raises(BadRow, match="outside"):
            image_at(path, pictures.parent)


def test_a_runs_image_is_read_from_its_answers_only_under_its_own_digest(data, tmp_path):
    stored = image_at(inline(CAT), data, new_reader(tmp_path / "images"))
    assert image_at(stored_reference(CAT), data) == CAT
    stored.source.write_bytes(DOG.read())
    with pytest.raises(BadRow, match="not as it was written"):
        image_at(stored_reference(CAT), data)


@pytest.fixture
def web():
    with picture_server(CAT) as server:
        yield server


def test_a_url_is_fetched_only_from_a_listed_host(web, data, tmp_path):
    for hosts in ([], ["*.example.com"]):
        with pytest.raises(BadRow, match=r"data\.image_hosts"):
            image_at(f"{web.url}/cat", data, new_reader(tmp_path / "images", hosts=hosts))
    with pytest.raises(BadRow, match=r"data\.image_hosts.*'localhost'"):
        image_at(f"{web.url}/away", data, new_reader(tmp_path / "images", hosts=["127.0.0.1"]))
    assert web.seen == [("/away", None)]


def test_a_url_is_fetched_once_for_a_run_and_without_credentials(web, data, tmp_path):
    url = f"{web.url}/moved".replace("//", "//ann:secret@")
    for _ in range(2):
        assert image_at(url, data, new_reader(tmp_path / "images", hosts=["127.0.0.1"])) == CAT
        web.picture = DOG
    assert web.seen == [("/moved", None), ("/cat", None)]


def test_a_failure_is_remembered_until_it_is_forgotten(web, data, tmp_path):
    for forget in (False, False, True):
        reader = new_reader(tmp_path / "images", hosts=["127.0.0.1"])
        if forget:
            assert len(web.seen) == 1
            reader.forget_failed_fetches()
        with pytest.raises(BadRow, match=r"could not be fetched.*status 404"):
            image_at(f"{web.url}/gone", data, reader)
    assert len(web.seen) == 2


@pytest.mark.parametrize(
    ("path", "seconds", "message"),
    [("endless", 30, "32,000,000 bytes"), ("slow", 0.3, "more than 0.3 seconds"), ("loop", 30, "too often")],
)
def test_a_fetch_is_bounded(web, path, seconds, message):
    with pytest.raises(BadRow, match=message):
        fetch(f"{web.url}/{path}", ["127.0.0.1"], seconds)
