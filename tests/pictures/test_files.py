"""Which cells and files are pictures, and how each is decoded."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from batchgen.errors import BadPicture
from batchgen.prompts import shelves
from batchgen.prompts.cells import for_template
from batchgen.prompts.picture_cells import PictureReader
from batchgen.prompts.picture_files import FORMATS, decoded, for_sending
from batchgen.prompts.pictures import pictures_in
from batchgen.prompts.shelves import FolderShelf, MemoryShelf
from tests.support.pictures import noise, saved

UPRIGHT = noise(0, 64, 32)
PNG = saved(UPRIGHT)
# How a camera that notes each orientation has stored the picture.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def read(cell, *folders, size=None):
    return pictures_in(PictureReader(folders, MemoryShelf())(for_template(cell), "photo", size).markers)


def assert_shows(data, expected, within=0):
    """To the engine and to a server. `within` is a mean, for a format that loses detail."""
    [picture] = read(data)
    media_type, sent = for_sending(data, picture)
    received = Image.open(io.BytesIO(sent))
    assert received.get_format_mimetype() == media_type and not received.getexif()
    for shown in (decoded(data, picture), received.convert("RGB")):
        assert shown.size == expected.size
        assert np.abs(np.asarray(shown, int) - np.asarray(expected.convert("RGB"), int)).mean() <= within


def claiming(width, height):
    """A small PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert_shows(saved(UPRIGHT, format), UPRIGHT, 12 if format in ("JPEG", "WEBP", "AVIF") else 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(format):
    for orientation, turn in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = saved(UPRIGHT.transpose(turn), format, exif=exif)
        assert_shows(data, UPRIGHT, 0 if format in ("PNG", "TIFF") else 12)


def test_so_is_a_png_with_exif_data_as_imagemagick_writes_it():
    exif, notes = Image.Exif(), PngInfo()
    exif[ExifTags.Base.Orientation] = 6
    notes.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n")
    assert_shows(saved(UPRIGHT.transpose(STORED[6]), pnginfo=notes), UPRIGHT)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_data_does_not_spoil_a_photo(format):
    assert_shows(saved(UPRIGHT, format, exif=b"Exif\0\0not what it should be"), UPRIGHT, 12)


def test_what_is_transparent_is_white():
    drawing = np.zeros((8, 8, 4), np.uint8)  # black throughout, so that dropping its alpha would show nothing
    drawing[2:4, :, 3] = 255
    expected, layer = Image.fromarray(255 - drawing[..., 3]), Image.fromarray(drawing)
    palette = Image.fromarray(drawing[..., 3] // 255).convert("P")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    deep = Image.fromarray((drawing[..., 3] // 255).astype(np.uint16))
    for data in (
        *(saved(layer), saved(layer.convert("LA")), saved(layer, "TIFF")),
        *(saved(palette, transparency=0), saved(palette, "GIF", transparency=0, optimize=False)),
        saved(deep, transparency=0),
    ):
        assert_shows(data, expected)


def test_other_depths_and_colour_models_keep_their_look():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    grey, deep = Image.fromarray(levels), levels.astype(np.uint16) * 257
    for data in (saved(Image.fromarray(deep)), saved(Image.fromarray(deep.astype(">u2")), "TIFF")):
        assert_shows(data, grey)
    for values in (levels.astype(np.float32) / 255, deep.astype(np.int32)):
        assert_shows(saved(Image.fromarray(values), "TIFF"), grey)
    assert_shows(saved(UPRIGHT.convert("CMYK"), "TIFF"), UPRIGHT)
    assert_shows(saved(UPRIGHT.convert("CMYK"), "JPEG"), UPRIGHT, 12)
    assert_shows(saved(UPRIGHT.quantize(16)), UPRIGHT)
    assert_shows(saved(grey.convert("1"), "TIFF", compression="group4"), grey.convert("1"))


def test_a_scan_gives_every_page_and_an_animation_its_first_frame():
    second = noise(1, 20, 30)
    scan = saved(UPRIGHT, "TIFF", save_all=True, append_images=[second])
    assert [decoded(scan, page).tobytes() for page in read(scan)] == [UPRIGHT.tobytes(), second.tobytes()]
    for format in ("GIF", "PNG"):
        assert_shows(saved(UPRIGHT, format, save_all=True, append_images=[noise(1, 64, 32)]), UPRIGHT)


def test_a_server_gets_a_plain_file_as_it_is_unless_it_is_larger_than_size():
    for data in (PNG, saved(UPRIGHT, "JPEG")):
        assert for_sending(data, *read(data))[1] == for_sending(data, *read(data, size=64))[1] == data
        assert Image.open(io.BytesIO(for_sending(data, *read(data, size=16))[1])).size == (16, 8)


def test_every_form_of_a_cell_gives_the_same_picture(tmp_path):
    (tmp_path / "a é").mkdir()
    (file := tmp_path / "a é" / "no suffix").write_bytes(PNG)
    (tmp_path / "link").symlink_to(file)
    cells = ["a é/no suffix", b"link", str(file), "a é/../link", "a é\\no suffix", [None, PNG]]
    cells += [{"bytes": PNG, "path": "elsewhere.png"}, {"bytes": None, "path": "link"}]
    cells += [f"data:image/png;base64,{base64.b64encode(PNG).decode()}"]
    assert [read(cell, tmp_path) for cell in cells] == [read(PNG)] * len(cells)
    assert read(None) == read([]) == []


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "the picture in `photo` is damaged"),
        (b"\xff\0 and so on", "is damaged, or is not JPEG, PNG"),
        (b"%PDF-1.7\n\xe2\xe3", "is a PDF. Convert it"),
        (b"\0\0\0\x18ftypheic\0\0", "is HEIC. Convert it"),
        (saved(UPRIGHT, "PCX"), "or is not JPEG"),
        (b"<svg>\n</svg>", "is text, and neither a path nor"),
        (claiming(10_000, 10_000), "has 10,000 x 10,000 pixels, and the limit is 80,000,000"),
        (claiming(70_000_000, 1), "has 70,000,000 x 1 pixels, and an edge may have 1,000,000"),
        (claiming(60_000, 60_000), "far more than 80,000,000 pixels"),
        (saved(UPRIGHT, "TIFF", save_all=True, append_images=[noise(0, 1, 1)] * 100), "more than 100 pages"),
        (b"", "is empty"),
        ({"bytes": None, "path": None}, "is empty"),
        (3, "should be bytes, a path, or a struct"),
        ({"url": "a.png"}, "should be bytes, a path, or a struct"),
        ("data:image/png;base64,A", "not valid base64"),
        ("http://127.0.0.1/a.png", "is a URL, which is never fetched"),
        ({"bytes": None, "path": "s3://bucket/a.png"}, "is a URL"),
        ("missing.png", "the picture 'missing.png' in `photo` is not found under"),
        ("x" * 1000, "is not found under"),
        (".", "is not a file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_what_is_no_picture_says_why(tmp_path, cell, problem, recwarn):
    with pytest.raises(BadPicture, match=problem):
        read(cell, tmp_path)
    assert not recwarn.list


def test_a_large_file_is_refused_unread_and_a_pipe_unopened(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(shelves.MOST_BYTES + 1)
    os.mkfifo(tmp_path / "pipe")
    for name, problem in (("large", "has 67,108,865 bytes, and the limit"), ("pipe", "is not a file")):
        with pytest.raises(BadPicture, match=problem):
            read(name, tmp_path)


def test_no_path_leads_out_of_the_folders(tmp_path):
    inside, beside = tmp_path / "job", tmp_path / "job-private"
    inside.mkdir(), beside.mkdir()
    (beside / "a.png").write_bytes(PNG)
    (inside / "link.png").symlink_to(beside / "a.png")
    (inside / "folder").symlink_to(beside)
    paths = ["../job-private/a.png", "../job-private/absent.png", str(beside / "a.png")]
    for path in (*paths, "link.png", "folder/a.png", "folder/../job-private/a.png", "..\\job-private\\a.png"):
        with pytest.raises(BadPicture, match="leads outside"):
            read({"bytes": None, "path": path}, inside)
    assert read("link.png", inside, beside) == read("a.png", inside / "folder") == read(PNG)


def test_a_loop_of_links_hides_no_link_that_leads_out(tmp_path):
    (inside := tmp_path / "job").mkdir()
    (tmp_path / "a.png").write_bytes(PNG)
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    (inside / "loop").symlink_to("loop")
    with pytest.raises(BadPicture, match="is not found|leads outside"):
        read("loop/../link.png", inside)


def test_a_name_that_both_folders_have_is_not_guessed(tmp_path):
    (tmp_path / "data").mkdir()
    for place in ("a.png", "data/a.png"):
        (tmp_path / place).write_bytes(PNG)
    assert read("data/a.png", tmp_path, tmp_path / "data")
    with pytest.raises(BadPicture, match="may be .*a.png or .*data/a.png"):
        read("a.png", tmp_path, tmp_path / "data")


@pytest.mark.parametrize("kind", [FolderShelf, lambda _: MemoryShelf()])
def test_a_file_that_changes_after_it_was_keyed_is_not_shown(tmp_path, kind):
    (file := tmp_path / "a.png").write_bytes(PNG)
    reader = PictureReader([tmp_path], kind(tmp_path / "shelf"))
    [picture] = pictures_in(reader("a.png", "photo").markers)
    assert reader.shelf.read(picture.digest) == PNG
    for change in (lambda: file.write_bytes(saved(noise(1))), file.unlink):
        change()
        with pytest.raises(BadPicture, match="changed or removed") as caught:
            reader.shelf.read(picture.digest)
        assert caught.value.transient
