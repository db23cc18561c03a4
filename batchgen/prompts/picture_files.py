"""Decodes the bytes of a picture as a viewer would show it: upright, opaque and in eight bits."""

import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from batchgen.errors import BadPicture
from batchgen.prompts.pictures import Picture

MOST_PIXELS = 80_000_000
MOST_EDGE = 1_000_000  # scaling takes 48 bytes for each pixel of an edge
MOST_PAGES = 100
# Pillow knows dozens more, some of which start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"
_OTHERS = {b"%PDF": "a PDF", b"ftyphei": "HEIC", b"ftypmif1": "HEIF", b"<svg": "SVG", b"<html": "a web page"}
_METADATA = {"exif", "xmp", "Raw profile type exif"}  # the last as ImageMagick puts it into a PNG file
_QUARTER_TURNS = (5, 6, 7, 8)
_JPEG_QUALITY = 92
_quiet = threading.Lock()  # the filters of warnings belong to the whole process


def page_sizes(data: bytes) -> dict[int, tuple[int, int]]:
    """The upright width and height of each page. Only headers are read."""
    with _quiet, warnings.catch_warnings(action="ignore"), _opened(data) as image:
        if image.format != "TIFF":  # the frames of any other are an animation, or a second view
            width, height = _checked(image).size
            return {0: (height, width) if _orientation(image) in _QUARTER_TURNS else (width, height)}
        sizes: dict[int, tuple[int, int]] = {}
        for page in range(MOST_PAGES + 1):
            try:
                image.seek(page)
            except EOFError:
                return sizes
            is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
            if not (page and is_thumbnail):
                sizes[page] = _checked(image).size
        raise BadPicture(f"has more than {MOST_PAGES} pages, which is the limit")


def decoded(data: bytes, picture: Picture) -> Image.Image:
    """In RGB, and of the size that `page_sizes` gave."""
    with _opened(data) as image:
        return _decoded(image, picture)


def for_sending(data: bytes, picture: Picture) -> tuple[str, bytes]:
    """A media type and a file that any server reads alike. Few heed EXIF, and none needs its GPS position."""
    with _opened(data) as image:
        own_type = image.get_format_mimetype()
        is_plain = own_type in ("image/jpeg", "image/png") and image.mode in ("RGB", "L")
        shown = _decoded(image, picture)
        if picture.size and max(shown.size) > picture.size:
            shown.thumbnail((picture.size, picture.size), Image.Resampling.LANCZOS)
        elif is_plain and not (image.has_transparency_data or image.info.keys() & _METADATA):
            return str(own_type), data
        is_photo, file = image.format in ("JPEG", "MPO", "WEBP", "AVIF"), io.BytesIO()
        shown.info.clear()
        shown.save(file, "JPEG" if is_photo else "PNG", quality=_JPEG_QUALITY)
        return "image/jpeg" if is_photo else "image/png", file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    try:
        yield Image.open(io.BytesIO(data), formats=FORMATS)
    except BadPicture:
        raise
    except UnidentifiedImageError:
        other = next((name for sign, name in _OTHERS.items() if sign in data[:256]), None)
        kind = f"is {other}. Convert it to" if other else "is damaged, or is not"
        raise BadPicture(f"{kind} {_NAMES}") from None
    except Image.DecompressionBombError:
        raise BadPicture(f"has far more than {MOST_PIXELS:,} pixels, which is the limit") from None
    except MemoryError:
        raise BadPicture("does not fit in memory", transient=True) from None
    except Exception as error:  # each format's reader has errors of its own
        raise BadPicture(f"is damaged: {error or type(error).__name__}") from None


def _checked(image: Image.Image) -> Image.Image:
    if image.width * image.height > MOST_PIXELS:
        raise BadPicture(f"has {image.width:,} x {image.height:,} pixels, and the limit is {MOST_PIXELS:,}")
    if max(image.size) > MOST_EDGE:
        raise BadPicture(f"has {image.width:,} x {image.height:,} pixels, and an edge may have {MOST_EDGE:,}")
    return image


def _orientation(image: Image.Image) -> object:
    """From the header. Like a browser, this passes over EXIF data that is damaged or follows the pixels."""
    if image.format == "TIFF":  # Pillow turns it by itself
        return None
    try:
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # a PNG's own would decode it
    except (SyntaxError, ValueError, struct.error):
        return None


def _decoded(image: Image.Image, picture: Picture) -> Image.Image:
    image.seek(picture.page)
    orientation = _orientation(image)
    _checked(image).load()
    shown = _opaque(_eight_bits(image))
    if orientation in range(2, 9):
        shown.info.clear()  # Pillow would write the rest of the EXIF data again, and fail on any odd entry
        shown.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(shown, in_place=True)
    if shown.size != (picture.width, picture.height):
        raise BadPicture("is damaged: its header gives another size than its pixels have")
    return shown


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper values at 255, and so make nearly all of them white."""
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):  # these have no agreed range, so they are stretched
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values -= values.min()
        return Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    return image


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
