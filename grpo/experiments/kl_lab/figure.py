"""The KL lab's picture."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grpo.experiments.kl_lab.convergence import RECORD_EVERY, Language, Outcome, measure
from grpo.objective.kl import exact_kl, k1, k2, k3

FLOOR = 1e-6  # of the logarithmic axis
BETAS = torch.logspace(-1.5, 1, 60).tolist()
# By whether the term is taken over the whole sequence, and whether it is importance-weighted.
MARKERS = {(False, False): "o", (True, False): "s", (False, True): "^", (True, True): "D"}


def draw(language: Language, outcomes: list[Outcome], beta: float, path: Path, title: str) -> None:
    figure = Figure(figsize=(15, 5.6), layout="constrained")
    estimators, training, frontier = figure.subplots(1, 3)
    _estimators(estimators, language)
    best = [measure(language, language.optimal_policy(other), beta) for other in BETAS]
    frontier.plot([p.kl_to_reference for p in best], [p.reward for p in best], color="grey", label="the frontier")
    optimum = measure(language, language.optimal_policy(beta), beta)
    frontier.plot(optimum.kl_to_reference, optimum.reward, "k+", markersize=26, label="π*")
    frontier.legend(loc="lower right", markerscale=0.5)
    terms = list(dict.fromkeys(outcome.kl.term for outcome in outcomes))
    for number, outcome in enumerate(outcomes):
        kl, end = outcome.kl, outcome.path[-1]
        marker = MARKERS[kl.by_sequence, kl.importance_weighted]
        style = {"color": colormaps["tab10"](terms.index(kl.term)), "marker": marker, "fillstyle": "none"}
        steps = [RECORD_EVERY * i for i in range(len(outcome.path))]
        distances = [max(point.kl_to_optimum, FLOOR) for point in outcome.path]
        label = kl.summary().partition(", beta")[0]
        training.plot(steps, distances, linewidth=1, markevery=(2 * number + 2, 30), label=label, **style)
        # Several terms end at the same point, so the markers grow.
        frontier.plot(end.kl_to_reference, end.reward, linestyle="", markersize=5 + number, **style)
    training.set(title="(b) Distance to π* over training", xlabel="step", ylabel="KL(π ‖ π*)", yscale="log")
    frontier.set(title=f"(c) End points at β = {beta:g}", xlabel="KL(π ‖ reference)", ylabel="reward")
    figure.legend(*training.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Title": title})


def _estimators(axes: Axes, language: Language) -> None:
    """Plots the mean and the spread of each KL estimator, for the optimal policies of a range of β."""
    reference = language.token_logprobs(language.reference).sum(-1)
    policies = torch.stack([language.optimal_policy(beta) for beta in BETAS if beta > 0.2])
    true = exact_kl(policies, reference).mean(-1)
    axes.plot(true, true, color="black", linewidth=6, alpha=0.15, label="true KL")
    for estimator, dashes, colour in ((k1, "-", "C0"), (k2, "-", "C1"), (k3, "--", "C3")):
        values = estimator(policies, reference)
        mean = (policies.exp() * values).sum(-1, keepdim=True)
        noise = (policies.exp() * (values - mean).square()).sum(-1).mean(-1).sqrt()
        axes.plot(true, mean.mean((1, 2)), dashes, color=colour, label=f"{estimator.__name__} mean")
        axes.plot(true, noise, ":", color=colour, label=f"{estimator.__name__} standard deviation")
    axes.set(title="(a) Estimates from one response", xlabel="true KL(π ‖ reference)", xscale="log", yscale="log")
    axes.legend()
