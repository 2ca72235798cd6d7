"""A plan as HTML for notebooks: what each pass reads, holds and writes, and then the figures."""

from __future__ import annotations

import collections
import html
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from draster._expr.tree import sources
from draster._regions.box import Grid, Shape, ceil_div
from draster._sizes import format_size
from draster.scheduling.planning.passes import Pass

_MAX_ROWS = 6
_EXACT_LINES, _MAX_LINES = 8, 24  # along one axis
_MAX_CHARACTERS = 32  # in one caption
_PANEL_WIDTH, _ROW_HEIGHT = 210, 196
_SIDE, _SLANT = 72, 0.5  # the longest edge in pixels, and how the first axis is foreshortened
_READ, _HELD, _WRITTEN = "#3b82c4", "#e08a1e", "#3a9d5d"


class _Panel(NamedTuple):
    title: str
    grid: Grid
    colour: str
    captions: Sequence[str]


def plan_html(passes: Sequence[Pass], rows: Sequence[tuple[str, str]]) -> str:
    left = 'style="text-align: left"'
    cells = [
        f"<tr><th {left}>{_escaped(a)}</th><td {left}>{_escaped(b)}</td></tr>" for a, b in rows
    ]
    return f"<div>{_svg(passes)}<table>{''.join(cells)}</table></div>"


def _svg(passes: Sequence[Pass]) -> str:
    by_array: dict[str, list[Pass]] = collections.defaultdict(list)
    for pass_ in passes:
        by_array[pass_.name].append(pass_)
    largest_first = sorted(by_array.values(), key=lambda own: -own[-1].expr.nbytes)
    rows = [(own, n) for own in largest_first for n in range(len(own)) if own[n].expr.size]
    parts, top = [], 0
    for own, number in rows[:_MAX_ROWS]:
        name = f"{_shortened(own[0].name, 60)}: " if own[0].name else ""
        heading = f"{name}pass {number + 1} of {len(own)}"
        parts.append(_text(4, top + 16, heading, 'font-weight="bold" text-anchor="start"'))
        for column, panel in enumerate(_panels(own[number], own)):
            middle = _PANEL_WIDTH * (column + 0.5)
            parts += _drawn(panel, middle, top)
            if column:
                parts.append(_text(_PANEL_WIDTH * column, top + 102, "→", 'font-size="20"'))
        top += _ROW_HEIGHT
    if len(rows) > _MAX_ROWS:
        top += 20
        parts.append(
            _text(4, top - 6, f"and {len(rows) - _MAX_ROWS:,} more", 'text-anchor="start"')
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{3 * _PANEL_WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="11" fill="currentColor" text-anchor="middle" '
        f'role="img" aria-label="Chunks and slabs, pass by pass">{"".join(parts)}</svg>'
    )


def _panels(pass_: Pass, own: Sequence[Pass]) -> list[_Panel]:
    expr, found = pass_.expr, sources(pass_.expr)
    source = max(found, key=lambda source: math.prod(source.shape))
    staged = any(other.intermediate and other.intermediate.source is source for other in own)
    read = _grid(source.shape, source.chunks)
    others = len([other for other in found if other.shape]) - 1
    label = "" if staged else source.label + f" and {others:,} more" * (others > 0)
    unit = _grid(expr.shape, pass_.sink.unit)
    if pass_.intermediate:
        written = _Panel("scratch files", pass_.grid, _WRITTEN, _counted(pass_.grid))
    elif math.prod(unit.cell) == 1:  # any part of such a file can be written alone
        written = _Panel("target", _grid(expr.shape, expr.shape), _WRITTEN, [_times(expr.shape)])
    else:
        written = _Panel("target chunks", unit, _WRITTEN, _counted(unit))
    each = format_size(pass_.slab_bytes)
    return [
        _Panel(
            "scratch files" if staged else "source chunks", read, _READ, [*_counted(read), label]
        ),
        _Panel("slabs", pass_.grid, _HELD, [*_counted(pass_.grid), each]),
        written,
    ]


def _grid(shape: Shape, cell: Shape) -> Grid:
    return Grid(shape, tuple([max(1, min(c, n)) for c, n in zip(cell, shape, strict=True)]))


def _counted(grid: Grid) -> list[str]:
    return [f"{grid.size:,}, each {_times(grid.cell)}" if grid.size > 1 else _times(grid.cell)]


def _times(shape: Shape) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "one value"


def _drawn(panel: _Panel, middle: float, top: float) -> Iterator[str]:
    """A cuboid of the three axes that are cut most often, with its first cell filled in."""
    grid = panel.grid
    by_cuts = sorted(range(len(grid.shape)), key=lambda a: (-grid.counts[a], -grid.shape[a]))
    axes = [(grid.shape[a], grid.cell[a]) for a in sorted(by_cuts[:3])]
    axes = [(0, 1), (1, 1), (1, 1)][: 3 - len(axes)] + axes
    longest = max([extent for extent, _ in axes])
    deep, high, wide = [n and _SIDE * max(0.2, (n / longest) ** 0.15) for n, _ in axes]
    deep *= _SLANT
    corner = (middle - (wide + deep) / 2, top + 96 - (high - deep) / 2)
    edges = [(deep, -deep), (0.0, high), (wide, 0.0)]

    def at(shares: Sequence[float]) -> str:
        x, y = (
            corner[i] + sum([s * e[i] for s, e in zip(shares, edges, strict=True)]) for i in (0, 1)
        )
        return f"{x:.1f} {y:.1f}"

    def faces(reach: Sequence[float]) -> str:
        d, h, w = reach
        outline = [(0, 0, 0), (d, 0, 0), (d, 0, w), (d, h, w), (0, h, w), (0, h, 0)]
        inner = [(0, 0, 0), (0, 0, w), (d, 0, w)]
        lines = f"M{'L'.join(map(at, inner))}M{at((0, 0, w))}L{at((0, h, w))}"
        return f'<path d="M{"L".join(map(at, outline))}Z"/><path fill="none" d="{lines}"/>'

    shares = [_cut_shares(extent, cell) for extent, cell in axes]
    rings = [
        *[((d, 0, 0), (d, 0, 1), (d, 1, 1)) for d in shares[0]],
        *[((0, h, 0), (0, h, 1), (1, h, 1)) for h in shares[1]],
        *[((0, 1, w), (0, 0, w), (1, 0, w)) for w in shares[2]],
    ]
    cuts = "".join(f"M{'L'.join(map(at, ring))}" for ring in rings)
    first = [along[0] if along else 1 for along in shares]
    yield _text(middle, top + 34, panel.title)
    yield (
        f'<g stroke="{panel.colour}" fill="{panel.colour}" stroke-linejoin="round">'
        f'<g fill-opacity="0.12">{faces((1, 1, 1))}</g>'
        f'<path fill="none" stroke-width="0.6" d="{cuts}"/>'
        f'<g fill-opacity="0.6">{faces(first)}</g></g>'
    )
    for line, caption in enumerate(panel.captions):
        yield _text(middle, top + 166 + 14 * line, _shortened(caption, _MAX_CHARACTERS))


def _cut_shares(extent: int, cell: int) -> list[float]:
    """Where the lines go, from 0 to 1. Beyond a few, one more stands for twice as many."""
    if (count := ceil_div(extent, cell)) > _EXACT_LINES:
        extent, cell = min(_MAX_LINES, _EXACT_LINES + round(math.log2(count / _EXACT_LINES))), 1
    return [at / extent for at in range(cell, extent, cell)]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{_escaped(text)}</text>'


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 3]}…{text[-most // 2 - 2 :]}"


def _escaped(text: str) -> str:
    """Notebooks would take text between dollar signs for mathematics, but not a lookalike."""
    printable = "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)
    return html.escape(printable).replace("$", "\N{FULLWIDTH DOLLAR SIGN}")
