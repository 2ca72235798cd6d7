"""Which pages make which image. Every full-size page, in a SubIFD too, ends up in one."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.sax.saxutils import unescape

import numpy as np
import tifffile

from draster._formats.tiff.segments import why_undecodable
from draster._regions.box import Shape

_DESCRIPTION, _ASCII = 270, 2
_OME_FILE = re.compile(
    r"""<[\w:]*(UUID|BinaryOnly)\b[^>]*?\b(?:FileName|MetadataFile)=(["'])(.*?)\2"""
)


class Image(NamedTuple):
    shape: Shape
    axes: str
    pages: list[Any]  # only the first, where `offset` is known
    offset: int | None  # of the whole image, if it is one uncompressed run
    kind: str
    number: int
    problem: str | None = None  # why it cannot be read


def find_images(tiff: tifffile.TiffFile, label: str) -> list[Image]:
    """List the images. Raises ValueError if the file is cut off before it has told them all."""
    _check_last_page(tiff)
    if not tiff.pages:
        return []
    _check_description(tiff)
    series = _series(tiff, label)
    levels = _lower_levels(series)
    if tiff.pages.first.software == "draster":  # tifffile misses levels that are one pixel wide
        series = [one for one in series if not one.keyframe.is_reduced]
    kind = series[0].kind if series else "generic"

    def by_page() -> list[Image]:
        return _stacks(_full_size_pages(tiff, levels, label))

    if kind == "generic":
        promised = (tiff.imagej_metadata or {}).get("images", 1)
        if isinstance(promised, int) and promised > len(tiff.pages):
            raise ValueError(f"it is truncated: its header promises {promised} planes")
        return by_page()

    images = [_image_of(one, number) for number, one in enumerate(series)]
    files = dict.fromkeys([tiff, *(page.parent for i in images for page in i.pages if page)])
    others = [page for file in files for page in _other_pages(file, series, images, levels, label)]
    if (
        kind in ("shaped", "imagej", "ome")
        and any(not page.is_subifd for page in others)
        and len(files) == 1
        and not any(image.problem or _lacks_pages(image) for image in images)
    ):
        return by_page()  # pages were added that the description does not count
    if kind == "shaped" and len(images) > 1 and not any(image.problem for image in images):
        first = images[0]
        layouts = {(image.shape, image.axes, image.pages[0].dtype) for image in images}
        if len(layouts) == 1 and not any(map(_lacks_pages, images)):
            # Written one call a plane, which makes each plane an image of its own.
            pages: list[Any] = [page for one in series for page in one]
            images = [Image((len(images), *first.shape), "I" + first.axes, pages, None, kind, 0)]
        elif all(map(_is_batch, series)) and len(stacks := by_page()) == 1:
            return stacks  # written a few planes at a time
    return images + _stacks(others)


def named_files(tiff: tifffile.TiffFile) -> list[str]:
    """List the files that OME-XML names: the rest of the set, and its companion file."""
    entities = {"&quot;": '"', "&apos;": "'"}
    names = (unescape(match[3], entities) for match in _OME_FILE.finditer(tiff.ome_metadata or ""))
    return [name for name in dict.fromkeys(names) if name]


@contextlib.contextmanager
def reopened(tiff: tifffile.TiffFile) -> Iterator[None]:
    """Open for a while one of a set's other files, which tifffile keeps closed."""
    with contextlib.ExitStack() as stack:
        if tiff.filehandle.closed:
            tiff.filehandle.open()
            stack.callback(tiff.filehandle.close)
        yield


def _check_last_page(tiff: tifffile.TiffFile) -> None:
    """tifffile takes a broken link between pages for the end of the file."""
    count = len(tiff.pages)
    link = tiff.pages.next_page_offset
    if link is None or tiff.is_scanimage:
        return
    tiff.filehandle.seek(link)
    data = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(data) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, data)[0]:
        raise ValueError(f"it is truncated or corrupt after {count} pages")


def _check_description(tiff: tifffile.TiffFile) -> None:
    """tifffile skips a tag that is cut off, and OME's XML is often the last thing in a file."""
    first, layout = tiff.pages.first, tiff.tiff
    if _DESCRIPTION in first.tags:
        return
    tiff.filehandle.seek(first.offset)
    (count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
    codes = np.frombuffer(tiff.filehandle.read(count * layout.tagsize), f"{tiff.byteorder}u2")
    if [_DESCRIPTION, _ASCII] in codes.reshape(count, -1)[:, :2].tolist():
        raise ValueError("it is truncated or corrupt: its description is cut off")


def _series(tiff: tifffile.TiffFile, label: str) -> list[tifffile.TiffPageSeries]:
    try:
        return list(tiff.series)  # newer releases find them only when asked
    except OSError:
        raise
    except Exception as error:  # an odd description raises all kinds
        if len(named_files(tiff)) > 1:  # its own pages are only part of the image
            raise
        warnings.warn(
            f"{label}: tifffile cannot follow its description ({error!r:.100}), "
            "so its pages are stacked in the order that they are stored",
            stacklevel=2,
        )
        return []
    finally:
        tiff.pages.useframes = False


def _lower_levels(series: Iterable[tifffile.TiffPageSeries]) -> set[tuple[Any, int]]:
    """Return the file and offset of each page that is a lower level of a pyramid."""
    return {
        (page.parent, page.offset)
        for one in series
        for level in one.levels[1:]
        if level.keyframe.size < one.keyframe.size
        and (one.kind != "generic" or level.keyframe.is_subifd)  # or it is only a guess
        for page in level
        if page is not None
    }


def _is_batch(series: tifffile.TiffPageSeries) -> bool:
    page_axes = series.keyframe.axes
    return series.axes in (page_axes, f"Q{page_axes}") and not series.is_truncated


def _image_of(series: tifffile.TiffPageSeries, number: int) -> Image:
    elsewhere = (page is None or page.parent is not series.parent for page in series)
    offset = None if series.is_multifile and any(elsewhere) else series.dataoffset or None
    pages = [series[0]] if offset is not None else list(series)
    problem = why_undecodable(series.keyframe)
    if series.transform is not None:
        problem = f"its {series.kind} pixels need scaling, which draster does not do"
    elif missing := sum(page is None for page in pages):
        problem = (
            f"{missing} of the {len(pages)} planes that it describes are missing; "
            "a file of the set may have been lost or renamed"
        )
    elif series.kind == "imagej":  # tifffile hands over every page, described or not
        pages = pages[: max(1, series.size // max(1, series.keyframe.size))]
    axes = series.axes if isinstance(series.axes, str) else "Q" * len(series.shape)
    return Image(series.shape, axes, pages, offset, series.kind, number, problem)


def _page_count(image: Image) -> int:
    return math.prod(image.shape) // max(1, image.pages[0].keyframe.size)


def _lacks_pages(image: Image) -> bool:
    """Tell whether an image in one run has planes with no tags, as ImageJ's large files do."""
    if image.offset is None or _page_count(image) <= 1:
        return False
    first, later = image.pages[0], _page_count(image) - 1
    if first.is_subifd:
        return first.keyframe.is_shaped and _described_run(first.keyframe) is not None
    if first.index + later >= len(first.parent.pages):
        return True
    with reopened(first.parent):
        last = first.parent.pages[first.index + later]
    return last.dataoffsets[:1] != (image.offset + later * first.keyframe.nbytes,)


def _other_pages(
    tiff: tifffile.TiffFile,
    series: list[tifffile.TiffPageSeries],
    images: list[Image],
    levels: set[tuple[Any, int]],
    label: str,
) -> list[tifffile.TiffPage]:
    """Return the full-size pages of `tiff` that are in none of `images`."""
    held, runs = [], []
    numbers: set[int] = set()
    with reopened(tiff):
        for one, image in zip(series, images, strict=True):
            pages = image.pages
            if image.offset is not None and pages[0].parent is tiff:
                runs.append(range(image.offset, image.offset + one.nbytes))
                tagged = not _lacks_pages(image)
                if tagged and (one.kind == "ome" or pages[0].subifds or pages[0].is_subifd):
                    pages = list(one)
                elif tagged:  # its pages need not be read
                    numbers.update(range(pages[0].index, pages[0].index + _page_count(image)))
            held += [page for page in pages if page is not None and page.parent is tiff]
        numbers.update(page.index for page in held if not page.is_subifd)
        tiff.pages.useframes = False
        rest: list[Any] = [tiff.pages[n] for n in range(len(tiff.pages)) if n not in numbers]
        known = levels | {(tiff, page.offset) for page in held}
        rest = [page for page in rest if not page.is_virtual and (tiff, page.offset) not in known]
        rest = [page.aspage() for page in rest]
        known |= {(tiff, page.offset) for page in rest}
        rest += [sub for page in held + rest for sub in _sub_pages(page, known, label)]
    return [
        page
        for page in rest
        if page.shape
        and not page.is_reduced
        and not any(offset in run for offset in page.dataoffsets[:1] for run in runs)
    ]


def _sub_pages(page: Any, known: set[tuple[Any, int]], label: str) -> Iterator[tifffile.TiffPage]:
    """Yield the pages in the SubIFDs of `page`, nested or chained, and add them to `known`."""
    tiff, layout = page.parent, page.parent.tiff
    offsets = list(page.subifds or ())
    for number, offset in enumerate(offsets):  # it grows as more are found
        if not offset or (tiff, offset) in known:
            continue
        known.add((tiff, offset))
        try:
            tiff.filehandle.seek(offset)
            (count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
            tiff.filehandle.seek(count * layout.tagsize, os.SEEK_CUR)
            link = struct.unpack(layout.offsetformat, tiff.filehandle.read(layout.offsetsize))
            tiff.filehandle.seek(offset)
            sub = tifffile.TiffPage(tiff, (page.index, number))
        except (ValueError, TypeError, struct.error):
            message = f"{label}: a SubIFD of page {page.index} is corrupt or cut off"
            warnings.warn(f"{message}, so any image in it is left out", stacklevel=2)
            continue
        offsets += [*(sub.subifds or ()), *link]
        yield sub


def _full_size_pages(
    tiff: tifffile.TiffFile, levels: set[tuple[Any, int]], label: str
) -> list[tifffile.TiffPage]:
    main = [page.aspage() for page in tiff.pages]
    known = levels | {(tiff, page.offset) for page in main}
    pages = [one for page in main for one in (page, *_sub_pages(page, known, label))]
    full = [page for page in pages if page.shape and not page.is_reduced]
    return full or [page for page in main if page.shape]


def _described_run(page: tifffile.TiffPage) -> Shape | None:
    """Return the shape of the stack that follows `page`, if tifffile wrote it with no more tags."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        described = json.loads(page.shaped_description or "")
        if described["truncated"] and page.is_final and math.prod(described["shape"]) > page.size:
            return tuple(described["shape"])
    return None


def _stacks(pages: Iterable[tifffile.TiffPage]) -> list[Image]:
    """Make an image of the pages of each shape and dtype, however each is compressed."""
    kinds: dict[Any, list[tifffile.TiffPage]] = {}
    for page in pages:
        alone = _described_run(page) and page.offset
        kinds.setdefault((page.shaped, page.dtype, why_undecodable(page), alone), []).append(page)
    images = []
    for stack in sorted(kinds.values(), key=lambda stack: all(page.is_subifd for page in stack)):
        first = stack[0]
        shape, axes, offset = first.shape, first.axes, None
        if run := _described_run(first):
            shape, axes, offset = run, "Q" * len(run), first.dataoffsets[0]
        elif len(stack) > 1:
            shape, axes = (len(stack), *shape), "I" + axes
        images.append(Image(shape, axes, stack, offset, "generic", 0, why_undecodable(first)))
    return images
