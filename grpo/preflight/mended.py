"""What a resume changes in a run from before run.json had `pass_rewards`. CHANGELOG.md has the causes."""

from typing import Any

from grpo.config.data import is_rating
from grpo.data.loading import EVALUATED, MEDIA
from grpo.preflight.plan import load_inputs
from grpo.preflight.types import Plan
from grpo.runs.fingerprints import data_fingerprint, same_content


def _has_json_arguments(content: Any) -> bool:
    calls = (call for m in content for call in m.get("tool_calls") or []) if isinstance(content, list) else ()
    return any(isinstance(call.get("function", call).get("arguments"), str) for call in calls)


def mended_faults(plan: Plan, earlier_data: str | None) -> dict[str, str]:
    """What will differ from here on, by config key. `earlier_data` is such a run's fingerprint of its training data."""
    config, data, found = plan.config, plan.config.data, dict[str, str]()
    if not earlier_data:
        return found
    if any(EVALUATED in one.dropped.values() for one in plan.train) or len(plan.train) < len(data.train):
        without_eval = config.model_copy(update={"data": data.model_copy(update={"eval": None})})
        _, _, whole, *_ = load_inputs(without_eval, plan.code, True, plan.model.pinned)
        if same_content(earlier_data, data_fingerprint(whole)):  # or else the data itself has changed too
            found["data.train"] = "rows that are evaluated on are now taken out of training"
    rated = "a filter for difficulty no longer chooses the held-out rows"
    if data.eval_fraction and any(is_rating(key) for source in data.sources(False) for key in source.keep or {}):
        found |= dict.fromkeys(("data.train", "data.eval"), rated)
    elif data.eval and any(map(is_rating, data.keep or {})):
        found["data.eval"] = rated
    for key, sets in (("data.train", plan.train), ("data.eval", plan.held_out)):
        if any(one.prompts[0].problem.layout.options.fields for one in sets):
            found[key] = "the model is now shown the options, with their letters"
        elif any(_has_json_arguments(prompt.problem.content) for one in sets for prompt in one.prompts):
            found[key] = "an earlier call's arguments are now given to the chat template as it takes them"
        elif any(prompt.images for one in sets for prompt in one.prompts):
            found[key] = "the model is now shown the rows' images"
        elif any(fault == MEDIA or "unreadable `" in fault for one in sets for fault in one.dropped.values()):
            found[key] = "rows with images, or with tests that cannot be run, are now dropped"
    layouts = [
        one.prompts[0].problem.layout
        for one in plan.held_out + plan.train * (config.data.curriculum.retire_above is not None)
    ]
    if any(
        config.eval.pass_reward not in each.rewards and each.verifiers.labels != each.rewards[:1] for each in layouts
    ):
        found["eval.pass_reward"] = "the first reward no longer decides whether a sample passes"
    if config.environments and any(s.form.startswith("verl") for s in plan.code.scorer.signatures().values()):
        found["rewards"] = "in verl's form, solution_str is now all of an episode, and not its last turn"
    if plan.sampling.stop_token_ids != plan.model.stop_token_ids(config.rollout.stop_tokens):
        found["rollout.stop_tokens"] = "those of the teacher and of the reference now end a sample too"
    return found
