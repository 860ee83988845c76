"""The audit's picture: each term's bias and noise against the distance from the reference."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from grpo.experiments.kl_audit.findings import Audit
from grpo.experiments.kl_audit.text import name


def draw(audits: Sequence[Audit], path: Path, title: str) -> None:
    """One panel for each term, as their intervals would hide each other. An interval without an end has no bar."""
    audits = sorted(audits, key=lambda audit: audit.kl_per_token)
    # With one update on a batch, weighting gives a term another's gradient.
    shown = [n for n, kl in enumerate(audits[0].terms) if not kl.importance_weighted and kl.term != "none"]
    figure = Figure(figsize=(15, 2.8 * -(-len(shown) // 4)), layout="constrained")
    distances, (blue, orange) = [audit.kl_per_token for audit in audits], colormaps["tab10"]([0, 1])
    for place, number in enumerate(shown, 1):
        axes = figure.add_subplot(-(-len(shown) // 4), 4, place)
        found = [audit.findings[number] for audit in audits]
        bias, low, high = zip(*(each.bias for each in found), strict=True)
        axes.plot(distances, bias, "o-", color=blue, label="bias, with its 95% interval")
        axes.vlines(distances, low, high, color=blue)
        axes.plot(distances, [each.noise for each in found], "x:", color=orange, label="noise")
        axes.set(title=name(found[0].kl) + " (the run's)" * (found[0] is audits[0].own))
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
    figure.supxlabel("KL(π ‖ reference) for each token")
    figure.supylabel("relative to the norm of the reverse KL's gradient")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Title": title})
