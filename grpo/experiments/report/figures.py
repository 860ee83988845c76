"""The report's figures. Each is drawn wide for the page, and `narrow` for a paper's column."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from grpo.experiments.report import column
from grpo.experiments.report.frontier import Frontier, Placement
from grpo.experiments.report.statistics import ENOUGH_SEEDS
from grpo.experiments.report.study import LONGEST_NAME, Arm, Study
from grpo.experiments.report.summary import PHASES, Curve, Titles, curve, curve_kinds, held_out_titles, seconds
from grpo.runs.logs import split_key
from grpo.runs.terminal import printable

# Okabe and Ito's colours, which stay apart for the colour-blind.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES, MARKERS = ("-", "--", "-."), "os^Dv<>"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # an arm's name is text
    "svg.fonttype": "none",  # and stays text, for an editor or a browser's fonts
    "svg.hashsalt": "grpo",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.hspace": 0.08,
    "font.size": 10,
}
MOST_SOURCES = 12  # that get a figure of their own, as each takes seconds to draw
FIGURE_FILES = re.compile(r"(frontier|reward-against-kl|time|(training|held-out)(-\d+)?)\.(svg|png|pdf)")


@dataclass(frozen=True)
class SavedFigure:
    kind: str
    source: str | None  # None for all sources together
    svg: Path


def save_figures(study: Study, frontier: Frontier | None, folder: Path) -> list[SavedFigure]:
    """Saves each figure that has any data as SVG and PNG, in place of those of an earlier report."""
    _clear(folder, (".svg", ".png"))
    saved: list[SavedFigure] = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the PNG shows a box, and the SVG the letter
        for kind, source, name, figure in _named_figures(study, frontier, narrow=False):
            _save(figure, svg := folder / f"{name}.svg")
            saved.append(SavedFigure(kind, source, svg))
    return saved


def save_pdfs(study: Study, frontier: Frontier | None, folder: Path) -> None:
    _clear(folder, (".pdf",))
    with matplotlib.rc_context(STYLE | column.STYLE):
        for _, _, name, figure in _named_figures(study, frontier, narrow=True):
            column.save_pdf(figure, folder / f"{name}.pdf")


def _clear(folder: Path, suffixes: Sequence[str]) -> None:
    folder.mkdir(exist_ok=True)
    for path in [path for path in folder.iterdir() if FIGURE_FILES.fullmatch(path.name) and path.suffix in suffixes]:
        path.unlink()


def _named_figures(
    study: Study, frontier: Frontier | None, narrow: bool
) -> Iterator[tuple[str, str | None, str, Figure]]:
    """A source's name may not do for a file's, so its figure gets a number."""
    kinds: list[str] = []
    for kind, source, figure in _figures(study, frontier, narrow):
        if figure:
            yield kind, source, kind if source is None else f"{kind}-{kinds.count(kind)}", figure
            kinds.append(kind)


def _save(figure: Figure, svg: Path) -> None:
    """Lays the figure out once for both files. Left to `savefig`, that would take longer than drawing them."""
    ConstrainedLayoutEngine().execute(figure)
    bounds = figure.get_tightbbox().padded(0.1)
    figure.savefig(svg, bbox_inches=bounds, metadata={"Date": None, "Creator": None})
    figure.savefig(svg.with_suffix(".png"), bbox_inches=bounds, dpi=200)


def _figures(study: Study, frontier: Frontier | None, narrow: bool) -> Iterator[tuple[str, str | None, Figure | None]]:
    yield "frontier", None, _frontier(frontier, narrow) if frontier else None
    yield "reward-against-kl", None, _reward_against_kl(study, narrow)
    for kind, log, by_source in curve_kinds(study.runs):
        for source, titles in list(by_source.items())[: 1 + MOST_SOURCES]:
            yield kind, source, _curves(study, log, titles, source, narrow)
    yield "time", None, _time([arm for arm in study.arms if arm.counted], narrow)


def _label(name: str) -> str:
    name = printable(name)
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME // 2]}…{name[-LONGEST_NAME // 2 :]}"


def _small() -> float:
    """The size of a label inside the axes."""
    return float(min(8, matplotlib.rcParams["font.size"]))


def _fitted(name: str, inches: float, narrow: bool) -> str:
    return column.wrapped(name, inches) if narrow else _label(name)


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": DASHES[number // len(COLOURS) % len(DASHES)]}


def _legend(
    figure: Figure, handles: Sequence[Artist], names: list[tuple[str, str]], across: int, narrow: bool
) -> Figure:
    """Each name comes with what follows it. `across` is the room in characters that a wide figure has."""
    if narrow:
        column.add_legend(figure, handles, [name + more for name, more in names])
    else:
        texts = [_label(name) + more for name, more in names]
        ncols = max(1, min(len(texts), across // (max(map(len, texts)) + 8)))
        figure.legend(handles, texts, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=ncols)
    return figure


def _arms_legend(figure: Figure, study: Study, across: int, narrow: bool, markers: bool = False) -> Figure:
    numbers = range(len(study.arms))
    lines = [Line2D([], [], marker=MARKERS[n % len(MARKERS)] if markers else None, **_style(n)) for n in numbers]
    names = [(arm.name, f" ({'control, ' if arm.control else ''}n = {len(arm.counted)})") for arm in study.arms]
    return _legend(figure, lines, names, across, narrow)


def _curves(study: Study, log: str, titles: Titles, source: str | None, narrow: bool) -> Figure | None:
    if not titles:
        return None
    across = min(2, len(titles)) if narrow else 3 if len(titles) <= 6 else 4
    down = math.ceil(len(titles) / across)
    # A title is centred on its axes, which have less room than their panel.
    titles = {key: _fitted(_label(title), column.WIDTH / across - 0.55, narrow) for key, title in titles.items()}
    heading = _fitted(_label(source or ""), 0.8 * column.WIDTH, narrow)
    breaks = sum(text.count("\n") for text in (heading, *titles.values()))
    figure = Figure(figsize=(column.WIDTH, 0.6 + down + 0.12 * breaks) if narrow else (11, 2.8 * down))
    if source is not None:
        figure.suptitle(heading, fontweight="bold")
    for place, (key, title) in enumerate(titles.items(), start=1):
        has_one_below = narrow and place + across <= len(titles)
        axes = figure.add_subplot(down, across, place, title=title, xlabel="" if has_one_below else "step")
        axes.xaxis.set_major_locator(MaxNLocator(3 if narrow else 5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        for number, arm in enumerate(study.arms):
            _band(axes, curve([getattr(run, log) for run in arm.counted], key), _style(number))
            for run in (run for run in arm.runs if run not in arm.counted):
                _band(axes, curve([getattr(run, log)], key), _style(number) | {"linestyle": ":", "linewidth": 0.8})
        if not axes.lines:
            axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        elif not split_key(key)[1].startswith("reward/"):  # an interval can reach below what is possible
            axes.set_ylim(bottom=max(axes.get_ylim()[0], -0.02 * axes.get_ylim()[1]))
        for step in study.forks:
            axes.axvline(step, color="#777777", linewidth=0.8, linestyle="--")
            axes.text(
                step, 0.98, " fork", color="#777777", size=_small(), va="top", transform=axes.get_xaxis_transform()
            )
    return _arms_legend(figure, study, 130, narrow)


def _band(axes: Axes, points: Curve, style: dict[str, Any]) -> None:
    if points:
        steps, values = list(points), list(points.values())
        axes.plot(steps, [value.mean for value in values], marker="." if len(steps) <= 12 else None, **style)
        low, high = ([math.nan if e.high is None else getattr(e, end) for e in values] for end in ("low", "high"))
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.13, linewidth=0)


def _reward_against_kl(study: Study, narrow: bool) -> Figure | None:
    held_out = "kl/per_sequence" in held_out_titles(study.runs)[None]
    log, key, samples = (
        ("evaluations", "kl/per_sequence", "held-out") if held_out else ("metrics", "kl/mean", "training")
    )
    figure = Figure(figsize=(column.WIDTH, 2.3) if narrow else (6.4, 4.2))
    unit = "sequence" if held_out else "token"
    axes = figure.add_subplot(xlabel=f"KL to the reference (nats per {unit})", ylabel=f"{samples} reward")
    for number, arm in enumerate(study.arms):
        logs, style, marker = [getattr(run, log) for run in arm.counted], _style(number), MARKERS[number % len(MARKERS)]
        kl, reward = curve(logs, key), curve(logs, "reward/mean")
        if not (steps := [step for step in kl if step in reward]):
            continue
        axes.plot([kl[s].mean for s in steps], [reward[s].mean for s in steps], marker=".", alpha=0.6, **style)
        x, y = kl[steps[-1]], reward[steps[-1]]
        xerr, yerr = (None if end.high is None else end.margin for end in (x, y))
        axes.errorbar(x.mean, y.mean, yerr, xerr, marker=marker, markersize=5 if narrow else 7, capsize=3, **style)
        for last in (rows[-1] for rows in logs if held_out and rows and len(logs) > 1):
            if last.get(key) is not None and last["reward/mean"] is not None:
                axes.plot(last[key], last["reward/mean"], marker, markersize=4, fillstyle="none", color=style["color"])
    return _arms_legend(figure, study, 85, narrow, markers=True) if axes.lines else None


def _frontier(frontier: Frontier, narrow: bool) -> Figure:
    figure = Figure(figsize=(column.WIDTH, 2.7) if narrow else (7.5, 4.8))
    axes = figure.add_subplot(xlabel="held-out KL to the reference (nats per sequence)", ylabel="held-out reward")
    # The comparison interpolates in the root of the KL, so on this scale its curves are the straight lines drawn.
    axes.set_xscale(
        "function", functions=(lambda kl: np.sign(kl) * np.abs(kl) ** 0.5, lambda root: root * np.abs(root))
    )
    lines = [_placement(axes, placement, number, narrow) for number, placement in enumerate(frontier.placements)]
    axes.margins(0.2 if narrow else 0.12, 0.12)
    left, right = axes.get_xlim()
    axes.set(xlim=(max(left, 0), right), ylim=axes.get_ylim())  # fixed now, as a few seeds' intervals dwarf the curves
    roots = np.linspace(math.sqrt(max(left, 0)), math.sqrt(right), 7 if narrow else 9)[1:-1]
    axes.set_xticks(ticks := [float(f"{root**2:.2g}") for root in roots], [f"{tick:g}" for tick in ticks])
    for line, placement in zip(lines, frontier.placements, strict=True):
        for kl, reward in ((point.kl, point.reward) for point in placement.points if point.kl.n >= ENOUGH_SEEDS):
            axes.errorbar(kl.mean, reward.mean, reward.margin, kl.margin, color=line.get_color(), alpha=0.3, lw=1)
    names = [(placement.name, f" (n = {len(placement.seeds)})") for placement in frontier.placements]
    return _legend(figure, lines, names, 95, narrow)


def _placement(axes: Axes, placement: Placement, number: int, narrow: bool) -> Line2D:
    style: dict[str, Any] = _style(number) | {"marker": MARKERS[number % len(MARKERS)]}
    for seed in placement.seeds if len(placement.seeds) > 1 else []:
        kls, rewards = zip(*placement.curve(seed), strict=True)
        axes.plot(kls, rewards, linewidth=0.6, markersize=4, fillstyle="none", alpha=0.6, **style)
    means = [(point.kl.mean, point.reward.mean) for point in placement.points]
    offset, side = ((5, -12), "left") if number % 2 else ((-5, 6), "right")  # either is clear of a rising line
    for point, place in zip(placement.points, means, strict=True):
        label = "" if point.beta is None else f"β = {point.beta:g}"
        axes.annotate(label, place, offset, textcoords="offset points", ha=side, size=_small(), color=style["color"])
    return axes.plot(
        *zip(*means, strict=True), linewidth=1.2 if narrow else 2, markersize=4.5 if narrow else 7, zorder=3, **style
    )[0]


def _time(arms: list[Arm], narrow: bool) -> Figure | None:
    if not arms:
        return None
    names = [_fitted(arm.name, 0.5 * column.WIDTH, narrow) for arm in arms]
    row = 0.2 + 0.12 * max(name.count("\n") for name in names)
    figure = Figure(figsize=(column.WIDTH, 0.5 + row * len(arms)) if narrow else (9, 1.2 + 0.35 * len(arms)))
    axes, spent, left = figure.add_subplot(xlabel="seconds a run"), list(map(seconds, arms)), [0.0] * len(arms)
    for phase, colour in zip(PHASES, ("#999999", *COLOURS), strict=False):
        axes.barh(range(len(arms)), [times[phase] for times in spent], left=left, color=colour, label=phase)
        left = [before + times[phase] for before, times in zip(left, spent, strict=True)]
    axes.set_yticks(range(len(arms)), names)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_ymargin(0.3 / len(arms))
    return _legend(figure, axes.get_legend_handles_labels()[0], [(phase, "") for phase in PHASES], 120, narrow)
