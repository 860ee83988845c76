"""The training loop."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from grpo.batching import fill_batch, for_learner, shaping_metrics
from grpo.data.order import Stream
from grpo.display import Display
from grpo.evaluation import run_evaluation
from grpo.health import Health
from grpo.plan import Plan
from grpo.results import RunResult
from grpo.rollouts import Group, describe, draw, score
from grpo.runs.folder import RunFolder
from grpo.sync import WeightSync
from grpo.terminal import warn
from rollout_workers.actor import Actor
from rollout_workers.pool import Pool


class Trainer:
    def __init__(self, plan: Plan, pool: Pool, learner: Actor, folder: RunFolder, display: Display) -> None:
        self.plan, self.pool, self.learner, self.folder, self.display = plan, pool, learner, folder, display
        self.config = plan.config
        self.sync = WeightSync(pool, learner, plan.engine, plan.spec.dtype, plan.config.sync.max_logprob_gap)
        weights = [share.source.weight for share in plan.train]
        self.prompts = Stream([share.prompts for share in plan.train], weights, plan.config.train.seed)
        self.health = Health()
        self.result = RunResult(folder.path, folder.path / "model", metrics=[], evaluations=[])
        self.times: dict[str, float] = {}

    def run(self) -> RunResult:
        last, checkpoint = self.config.train.steps, self.config.checkpoint
        self.verify()
        self.evaluate(0)
        for step in range(1, last + 1):
            self.step(step)
            if _due(step, checkpoint.every) and step < last:
                self.folder.save_checkpoint(step, checkpoint.keep, self.write_model)
            if _due(step, self.config.eval.every) and step < last:
                self.evaluate(step)
        self.folder.save_model(self.write_model)  # first, so that a failing evaluation cannot lose it
        self.evaluate(last)
        return self.result

    def step(self, step: int) -> None:
        algorithm, self.times = self.config.algorithm, {}
        with self.timed("step"):
            groups, replaced = fill_batch(algorithm, self.config.train.prompts_per_step, partial(self.roll_out, step))
            with self.timed("learn"):
                batch = [for_learner(algorithm, group, self.plan.sampling.max_new_tokens) for group in groups]
                learned = self.learner.call("step", batch, step).result()
            self.sync.check_gap(learned["sync/logprob_gap"], step)
            with self.timed("sync"):
                self.sync.push(version=step)
        shaping = shaping_metrics(algorithm, groups, replaced, self.plan.sampling.max_new_tokens)
        metrics = describe(groups + replaced, len(self.plan.train) > 1) | shaping | learned | self.times
        self.folder.log_step(step, metrics, groups, replaced)
        self.result.metrics.append({"step": step, **metrics})
        self.display.step(step, metrics)
        for warning in self.health.warnings(self.result.metrics):
            warn(warning)

    def roll_out(self, step: int, count: int, retry: int) -> list[Group]:
        """Draws and scores a group for each of the next `count` prompts."""
        plan, prompts = self.plan, self.prompts.take(count)
        stream = ("retry", step, retry) if retry else ("train", step)
        with self.timed("sample"):
            samples = draw(self.pool, prompts, plan.sampling, self.config.train.seed, *stream)
        with self.timed("reward"):
            return score(plan, prompts, samples, step - 1, self.config.train.seed, *stream)

    def verify(self) -> None:
        if reason := self.learner.call("plain_path_reason").result():
            warn(f"this model is trained one sample at a time, without prefix sharing, because {reason}.")
        self.display.phase("testing the weight sync")
        vocabulary = min(len(self.plan.model.tokenizer), self.plan.model.config.vocab_size)
        self.sync.self_test(vocabulary, self.plan.spec.max_length, self.plan.sampling.temperature)

    def evaluate(self, step: int) -> None:
        if self.plan.held_out:
            self.display.phase("evaluating")
            metrics, groups = run_evaluation(self.plan, self.pool, step)
            self.folder.log_evaluation(step, metrics, groups)
            self.result.evaluations.append({"step": step, **metrics})
            self.display.evaluation(step, metrics)

    def write_model(self, folder: Path) -> None:
        self.display.phase("saving the model")
        self.learner.call("save", str(folder)).result()
        self.plan.model.save_beside_weights(folder)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.display.phase(phase)
        start = time.perf_counter()
        yield
        self.times[f"time/{phase}"] = self.times.get(f"time/{phase}", 0.0) + time.perf_counter() - start


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
