"""`grpo score`: tries a config's rewards on saved completions."""

from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo.commands.saved import SavedRow, read_saved
from grpo.config.schema import Config
from grpo.errors import public_errors
from grpo.runs.secrets import Secrets, find_secrets
from grpo.terminal import say, warn
from rewards.records import Attempt, Progress, Score
from rewards.scorer import Scorer

NAMED_ROWS = 10  # on stderr; each row's own result says what befell it


def run_score(config: Config, path: Path) -> list[dict[str, Any]]:
    with public_errors(), Scorer(config.rewards, warn, patient=True) as scorer:
        rows = read_saved(config, path, scorer, warn)
        _set_aside_unreadable(rows, scorer)
        attempts = [row.attempt for row in rows if row.attempt and not row.fault]
        groups = [list(run) for _, run in groupby(attempts, lambda attempt: (attempt.prompt, attempt.answer))]
        scores = (score for group in scorer.score(groups, Progress(0, config.train.steps)) for score in group)
        secrets = find_secrets(config)
        results = [_result(row, None if row.fault else next(scores), secrets) for row in rows]
    failed = [(row, result["error"]) for row, result in zip(rows, results, strict=True) if "error" in result]
    for row, error in failed[:NAMED_ROWS]:
        warn(f"{row.origin}: {error}")
    totals = [result["reward"] for result in results if result["reward"] is not None]
    mean = f", mean reward {fmean(totals):.4g}" if totals else ""
    say(f"{len(rows):,} rows: {len(totals):,} scored{mean}, {len(failed):,} with an error")
    return results


def _set_aside_unreadable(rows: list[SavedRow], scorer: Scorer) -> None:
    by_rewards: dict[tuple[str, ...], list[tuple[SavedRow, Attempt]]] = {}
    for row in rows:
        if row.attempt:
            by_rewards.setdefault(row.attempt.rewards, []).append((row, row.attempt))
    for labels, pairs in by_rewards.items():
        unreadable = scorer.unreadable(labels, [(a.answer, a.columns) for _, a in pairs])
        for place, name in unreadable.items():
            pairs[place][0].fault = f"its gold ({name}) is missing or unreadable"
        if unreadable and (advice := scorer.gold_advice(labels)):
            warn(f"{len(unreadable):,} of {len(pairs):,} golds cannot be read. {advice}")


def _result(row: SavedRow, score: Score | None, secrets: Secrets) -> dict[str, Any]:
    if score is None:
        return {"row": row.number, "reward": None, "rewards": {}, "error": row.fault}
    errors = "; ".join(f"{label} {failure}" for label, failure in score.failures.items())
    result = {"row": row.number, "reward": score.total, "rewards": score.parts | score.extras}
    return result | secrets.reward_texts(score) | ({"error": secrets.scrub(errors)} if errors else {})
