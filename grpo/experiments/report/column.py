"""Fitting a figure to a paper's column, so that it can be printed without scaling."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Annotation
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from grpo.experiments.report.escaping import code_point, one_line
from grpo.experiments.report.paper import WRITTEN_BY

WIDTH = 3.3  # inches
POINTS = 7  # the size of all text
FONT = font_manager.FontProperties(family=["DejaVu Sans"], size=POINTS)  # it comes with matplotlib
STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType, as publishers refuse the default, Type 3
    "pdf.use14corefonts": False,
    "savefig.bbox": None,
    "font.family": FONT.get_family(),
    "font.size": POINTS,
    **dict.fromkeys(("axes.titlesize", "axes.labelsize", "figure.titlesize", "legend.fontsize"), POINTS),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), POINTS),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2),
    "axes.formatter.limits": (-3, 5),
    "axes.labelpad": 2,
    "axes.titlepad": 3,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1,
    "lines.markersize": 4,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.3,
    "figure.constrained_layout.hspace": 0.02,
}


def wrapped(text: str, inches: float) -> str:
    """Breaks the text into lines of at most that width. A character that the font lacks becomes its code point."""
    font = font_manager.get_font(font_manager.findfont(FONT))
    text = "".join(sign if font.get_char_index(ord(sign)) else code_point(sign) for sign in one_line(text))
    length = len(text)
    while length > 1 and (widest := max(map(_inches, textwrap.wrap(text, length)), default=0)) > inches:
        length = max(1, min(length - 1, int(length * inches / widest) + 1))
    return "\n".join(textwrap.wrap(text, length or 1))


def _inches(line: str) -> float:
    return float(text_to_path.get_text_width_height_descent(line, FONT, ismath=False)[0]) / 72


def add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Puts the legend below the axes, and makes the figure taller by as much."""
    handle = 4 * POINTS / 72  # with the space on each side of it
    names = [wrapped(name, WIDTH - handle - 0.1) for name in names]
    widest = max(_inches(line) for name in names for line in name.split("\n"))
    ncols = max(1, min(len(names), int((WIDTH - 0.1) // (widest + handle))))
    legend = figure.legend(handles, names, loc="outside lower center", ncols=ncols)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _hide_crowded_labels(figure: Figure) -> None:
    """Of points' labels that overlap, only the first is kept, as none of them could be read."""
    taken: list[Bbox] = []
    for label in figure.findobj(Annotation):
        if (box := label.get_window_extent()).count_overlaps(taken):
            label.set_visible(False)
        else:
            taken.append(box)


def save_pdf(figure: Figure, path: Path) -> None:
    """The page is the figure's own size, so all have the column's width."""
    ConstrainedLayoutEngine().execute(figure)
    _hide_crowded_labels(figure)
    content = io.BytesIO()  # its last part says who wrote it, so half a file would count as a user's
    figure.savefig(content, format="pdf", metadata={"Creator": WRITTEN_BY, "CreationDate": None})
    path.write_bytes(content.getvalue())
