"""What a resume changes in a run from before run.json had `pass_rewards`. CHANGELOG.md has the causes."""

from grpo.config.data import is_rating
from grpo.data.loading import EVALUATED
from grpo.preflight.types import Plan


def mended_faults(plan: Plan) -> dict[str, str]:
    """What will differ from here on by config key."""
    config, found = plan.config, {}
    if any(EVALUATED in one.dropped.values() for one in plan.train) or len(plan.train) < len(config.data.train):
        found["data.train"] = "rows that are evaluated on are now taken out of training"
    splits_rated = config.data.eval_fraction and any(
        is_rating(k) for s in config.data.sources(False) for k in s.keep or {}
    )
    if splits_rated or (config.data.eval and any(map(is_rating, config.data.keep or {}))):
        found |= dict.fromkeys(("data.train", "data.eval"), "a filter by pass rate no longer chooses the held-out rows")
    layouts = [
        one.prompts[0].problem.layout
        for one in plan.held_out + plan.train * (config.data.curriculum.retire_above is not None)
    ]
    if any(config.eval.pass_reward not in each.rewards and each.verifiers != each.rewards[:1] for each in layouts):
        found["eval.pass_reward"] = "the first reward no longer decides whether a sample passes"
    if plan.sampling.stop_token_ids != plan.model.stop_token_ids(config.rollout.stop_tokens):
        found["rollout.stop_tokens"] = "those of the teacher and of the reference now end a sample too"
    return found
