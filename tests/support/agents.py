"""Agents in their real processes, behind the real endpoint, with scripted replies in place of an engine."""

import contextlib
from dataclasses import replace

from grpo.config.loading import load_config
from grpo.episodes.agent import AgentEpisode
from grpo.episodes.endpoint import Endpoint
from grpo.episodes.rollout import Draw, Rollout
from grpo.preflight.plan import make_plan
from grpo.rollout.groups import Group, GroupScorer
from grpo.runs.secrets import start_user_code
from rewards.records import ProcessLostError
from rollout_workers.types import Sample


class Stage:
    def __init__(self, plan, endpoint):
        self.plan, self.endpoint, self.tokenizer = plan, endpoint, plan.model.tokenizer
        self.prompts = {prompt.problem.content: prompt for prompt in plan.train[0].prompts}
        self.draws = []

    def saying(self, *texts, finished=True):
        """Replies with these texts in turn, and then repeats the last. Each character is a token by itself."""
        left = list(texts)

        def reply(draw):
            samples = []
            for _ in range(draw.sampling.samples):
                text = left.pop(0) if len(left) > 1 else left[0]
                ids = [token for character in text for token in self.tokenizer.encode(character)]
                ids += [self.tokenizer.eos_token_id] * finished
                samples.append(Sample(ids, [0.0] * len(ids), "stop" if finished else "length", 0))
            return samples

        return reply

    def play(self, prompt, reply, seed=0, **sampling):
        plan, rollout, self.draws = self.plan, Rollout(), []
        problem, sampling = self.prompts[prompt].problem, replace(plan.sampling, **sampling)
        episode = AgentEpisode(
            self.endpoint, plan.conversations, problem, sampling, plan.engine_spec.max_length, rollout
        )
        with contextlib.closing(driver := episode.play(0, seed)), contextlib.suppress(StopIteration):
            wanted = next(driver)
            while True:
                self.draws += [wanted] * isinstance(wanted, Draw)
                try:
                    result = reply(wanted) if isinstance(wanted, Draw) else wanted()
                except ProcessLostError as error:
                    wanted = driver.throw(error)
                else:
                    wanted = driver.send(result)
        return rollout

    def score(self, prompt, rollouts):
        scorer = GroupScorer(self.plan.code.scorer, self.tokenizer, self.plan.sampling.stop_token_ids, 1)
        scorer.score([Group(self.prompts[prompt], rollouts)], 0)
        return [rollout.score.total for rollout in rollouts]


@contextlib.contextmanager
def staged(model, prompts, environment, **more):
    settings = {"model": {"name": str(model)}, "environment": environment, "rollout": {"max_new_tokens": 64}} | more
    config = load_config(settings, data=[{"prompt": prompt, "answer": "7"} for prompt in prompts])
    with start_user_code(config, keep_going=True) as code, contextlib.closing(Endpoint()) as endpoint:
        yield Stage(make_plan(config, code, training=True), endpoint)
