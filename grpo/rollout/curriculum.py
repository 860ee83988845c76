"""The curriculum: it keeps each training prompt's pass rate, and retires the prompts that the policy has learned."""

from collections import defaultdict
from collections.abc import Sequence

from grpo.config.data import CurriculumSettings
from grpo.config.sections import EvalSettings
from grpo.data.order import PromptOrder
from grpo.data.prompts import Prompt
from grpo.episodes.rollout import Rollout
from grpo.errors import logger
from grpo.rollout.groups import Group
from grpo.rollout.passing import count_passes, pass_labels
from grpo.runs.checkpoints import CurriculumState
from grpo.types import Metrics

# Few prompts are left if they are under this share of their source, or would not fill its part of this many steps.
FEW_SHARE, FEW_STEPS = 0.1, 2


class Curriculum:
    def __init__(
        self,
        settings: CurriculumSettings,
        passing: EvalSettings,
        order: PromptOrder[Prompt],
        prompts_per_step: int,
        data_fingerprint: str,
    ) -> None:
        """`passing` says what a sample must score to pass."""
        self.settings, self.passing, self.order = settings, passing, order
        # Counts hold only for the rewards that made them. A fingerprint that names none stands for the first reward.
        layouts = dict.fromkeys(prompt.problem.layout for prompts in order.sources for prompt in prompts)
        chosen = (each for each in layouts if passing.pass_reward not in each.rewards)
        deciders = "".join(
            f" by {each.verifiers.labels}" for each in chosen if each.verifiers.labels != each.rewards[:1]
        )
        self.prompts_per_step, self.data_fingerprint = prompts_per_step, data_fingerprint + deciders
        self.places = {
            prompt.problem: (source, index)
            for source, prompts in enumerate(order.sources)
            for index, prompt in enumerate(prompts)
        }
        self.passed = [[0] * len(prompts) for prompts in order.sources]
        self.scored = [[0] * len(prompts) for prompts in order.sources]

    @property
    def left(self) -> int:
        return len(self.places) - sum(map(len, self.order.retired))

    @property
    def is_exhausted(self) -> bool:
        """Data that never filled a step is repeated within it, as in any run, until a prompt is retired."""
        return self.left < min(self.prompts_per_step, len(self.places))

    def update(self, groups: Sequence[Group]) -> None:
        """Counts a step's samples, and retires prompts. A prompt that the step drew twice is judged once, on both."""
        drawn: defaultdict[tuple[int, int], list[Rollout]] = defaultdict(list)
        for group in groups:
            drawn[self.places[group.prompt.problem]] += group.rollouts
        had_few = self._sources_with_few()
        for (source, index), rollouts in drawn.items():
            layout = self.order.sources[source][index].problem.layout
            labels = pass_labels(self.passing, layout)
            # A sample without a score teaches nothing, so it is no reason to keep the prompt.
            scored = (
                r for r in rollouts if r.score.total is not None and any(r.score.parts[n] is not None for n in labels)
            )
            count = count_passes(self.passing, layout, scored)
            # Samples that were judged once are forgotten, or early failures would keep a learned prompt for long.
            if count.judged and self.scored[source][index] >= self.settings.min_samples:
                self.passed[source][index] = self.scored[source][index] = 0
            self.passed[source][index] += count.passed
            self.scored[source][index] += count.judged
            self._retire_if_learned(source, index)
        for source in sorted(self._sources_with_few() - had_few):
            self._warn(source)

    def metrics(self) -> Metrics:
        return {"curriculum/retired": len(self.places) - self.left, "curriculum/left": self.left}

    def state(self) -> CurriculumState:
        passed, scored = ([list(counts) for counts in each] for each in (self.passed, self.scored))
        return CurriculumState(self.data_fingerprint, list(self.order.skipped), passed, scored)

    def restore(self, state: CurriculumState) -> None:
        if state.data_fingerprint != self.data_fingerprint or len(state.skipped) != len(self.order.sources):
            logger.warning(
                "the training prompts have changed, or the reward that says which pass, so the curriculum starts "
                "again with none retired."
            )
            return
        self.order.skipped = list(state.skipped)
        self.passed, self.scored = ([list(counts) for counts in each] for each in (state.passed, state.scored))
        for source, index in self.places.values():
            self._retire_if_learned(source, index)

    def _retire_if_learned(self, source: int, index: int) -> None:
        passed, scored, limit = self.passed[source][index], self.scored[source][index], self.settings.retire_above
        if limit is not None and scored >= self.settings.min_samples and passed / scored > limit:
            self.order.retired[source].add(index)

    def _sources_with_few(self) -> set[int]:
        order, few = self.order, set[int]()
        for source, (prompts, retired) in enumerate(zip(order.sources, order.retired, strict=True)):
            per_step = self.prompts_per_step * float(order.weights[source] / sum(order.weights))
            if retired and len(prompts) - len(retired) < max(FEW_SHARE * len(prompts), FEW_STEPS * per_step):
                few.add(source)
        return few

    def _warn(self, source: int) -> None:
        prompts, is_mix = self.order.sources[source], len(self.order.sources) > 1
        what = f"prompts of {prompts[0].problem.layout.source.title}" if is_mix else "training prompts"
        logger.warning(
            f"the curriculum has left only {len(prompts) - len(self.order.retired[source]):,} of the {len(prompts):,} "
            f"{what}, so the same few are drawn again and again. The run ends when too few are left for a step. Add "
            "harder problems, or raise data.curriculum.retire_above or data.curriculum.min_samples."
        )
