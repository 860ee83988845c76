"""`grpo check`'s trial of one source's rewards: is the gold paid, and can a lazy policy earn as much?"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from grpo.commands import synthetic
from grpo.commands.synthetic import BOX, COMMONEST, GOLD, SLOT, WRONG, Form, Golds, Spelling
from grpo.data.loading import PromptSet
from grpo.data.prompts import Prompt
from grpo.errors import InputError
from grpo.preflight.plan import Plan
from grpo.rollout.reward_inputs import reward_inputs
from grpo.runs.terminal import columns
from rewards.records import Progress, RewardInput, Score, find_column
from rewards.settings import Code, Http, RewardModel, RewardSettings

MOST_ROWS, FEWEST_ROWS, ROWS_IN_A_MIX = 12, 4, 24  # of one source, and of all sources together
SECONDS = 15.0  # after which no further row of a source is begun
NEARLY = 0.8  # of the way from a wrong answer's reward to the gold's
SLIGHT = 0.05  # of the widest gap between gold and wrong: less is a side effect, as of their lengths
COMPLETION_FIELDS = {"completion", "completion_ids", "finished", "rendered_prompt"}


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str


class RewardTrial:
    """Scores as it is made. A reward may be slow or cost money, so the rows, the forms and the time are bounded."""

    def __init__(self, plan: Plan, share: PromptSet) -> None:
        self.plan, self.share, self.deadline = plan, share, time.monotonic() + SECONDS
        self.layout = share.prompts[0].problem.layout
        self.rewards = [reward for reward in plan.config.rewards if reward.title in self.layout.rewards]
        self.weights = {reward.title: reward.weight for reward in self.rewards if reward.weight}
        self.signatures = plan.scorer.signatures(self.layout.rewards)
        self.scored: dict[tuple[int, str], Score] = {}  # by the prompt's id and the completion
        golds = Golds(share.prompts, self.rewards)
        self.asking = [reward.title for reward in self.rewards if self._asks_for_gold(reward)]
        # A reward that checks another column, as `code` does, has no use for the answer.
        is_seen = self.asking or any(s.wants_all and not s.gold for s in self.signatures.values())
        self.golds = golds if golds.exist and is_seen else None
        costly = any(isinstance(reward, Code | Http | RewardModel) for reward in self.rewards)
        count = FEWEST_ROWS if costly else min(MOST_ROWS, max(FEWEST_ROWS, ROWS_IN_A_MIX // len(plan.train)))
        prompts = golds.sample(count)
        self.rendered = self._rendered(prompts[0])
        forms = self._find_forms(prompts, self.golds) if self.golds else [self._plain_form()]
        self.rows: list[dict[Spelling, Score]] = []
        self.examples: dict[Spelling, str] = {}
        for prompt in prompts:
            if len(self.rows) >= 2 and time.monotonic() > self.deadline:
                break
            texts = synthetic.completions(prompt.problem, self._rendered(prompt), self.golds, forms)
            self.rows.append(dict(zip(texts, self._score(prompt, list(texts.values())), strict=True)))
            self.examples = self.examples or texts
            if time.monotonic() > self.deadline:
                self._refuse_broken()
        self._refuse_broken()
        self.telling = self._telling_rewards()

    def report(self) -> list[str]:
        table = [(spelling[0], _short(self.examples[spelling]), self._parts(spelling)) for spelling in self._best()]
        count = "1 row" if len(self.rows) == 1 else f"{len(self.rows)} rows"
        return [
            f"\nThe first prompt of {self.share.source.title}, as the model reads it:",
            *(f"  | {line}" for line in self.rendered.split("\n")),
            f"Rewards for made-up completions, as means over {count}, each beside the first row's completion:",
            *(f"  {line}" for line in columns(table)),
            *["  There is no gold to compare them with. Try a right completion with `grpo score`."] * (not self.golds),
        ]

    def findings(self) -> list[Finding]:
        return [*self._unpaid_gold(), *self._paid_laziness(), *self._passed_tests()]

    def _unpaid_gold(self) -> Iterator[Finding]:
        if not self.golds:
            return
        for labels in filter(None, [*([label] for label in self._suspects()), self.telling]):
            if 2 * (wins := self._wins(labels)) < len(self.rows):
                how = "nothing" if self._mean((GOLD, 0), labels) <= 0 else "no more than a wrong answer"
                yield Finding(
                    f"the gold earns {how} from {', '.join(labels)}",
                    f"It beats a wrong answer on {wins} of {len(self.rows)} rows, in the best of the forms that were "
                    f"tried, such as {_short(self.examples[GOLD, 0])}. Check data.answer_field and the reward. If "
                    "that wants another form, try a right completion with `grpo score`.",
                )

    def _suspects(self) -> list[str]:
        """The rewards that ought to tell the gold from a wrong answer, and do not."""
        # A penalty owes the gold nothing, and a reward that leaves all of a source's rows unscored does not apply.
        others = [label for label, weight in self.weights.items() if weight > 0 and label not in self.telling]
        applying = [label for label in others if any(row[GOLD, 0].parts[label] is not None for row in self.rows)]
        unpaid = [label for label in applying if self._mean((GOLD, 0), [label]) <= 0]
        if self.telling:  # beside those, a lighter one of the user's own may be a bonus for a form that was not tried
            heavy = max(self.weights[label] for label in self.telling) / 2
            return [a for a in unpaid if a in self.asking and (self.signatures[a].gold or self.weights[a] > heavy)]
        if asking := [label for label in applying if label in self.asking]:
            return [label for label in asking if label in unpaid] or asking
        if any(isinstance(reward, Code | RewardModel) for reward in self.rewards):  # then the answer is not the point
            return []
        return [label for label in unpaid if self.signatures[label].wants_all] if applying else others

    def _paid_laziness(self) -> Iterator[Finding]:
        """Only rewards that tell right from wrong count, so that a bonus for form neither hides nor makes a hole."""
        if not self.telling:
            return
        gold, wrong = (self._mean((policy, 0), self.telling) for policy in (GOLD, WRONG))
        for spelling in self._best():
            policy, earned = spelling[0], self._mean(spelling, self.telling)
            is_lazy = policy not in (GOLD, WRONG) and (policy != COMMONEST or len(self.rows) >= FEWEST_ROWS)
            if is_lazy and earned - wrong >= NEARLY * (gold - wrong):
                paying = [
                    label for label in self.telling if self._gain(spelling, label) > self._gain((GOLD, 0), label) / 2
                ]
                fix = "Balance the data's golds" if policy == COMMONEST else "Pay only for one final answer"
                yield Finding(
                    f"{', '.join(paying)} can be earned by {policy}",
                    f"Completions such as {_short(self.examples[spelling])} earn {earned:.3g}, where the gold earns "
                    f"{gold:.3g} and a wrong answer {wrong:.3g}, so a model can learn that in place of the task. {fix}"
                    f"{', after the reasoning' * (policy == synthetic.UNCLOSED)}.",
                )

    def _passed_tests(self) -> Iterator[Finding]:
        """A built-in that checks another column than the answer gives 1 for a right completion."""
        for label in self.weights:
            if self.signatures[label].gold in (None, "answer") or label in self.telling or self.weights[label] < 0:
                continue
            lazy = (spelling for spelling in self.examples if spelling[0] not in (GOLD, COMMONEST))
            best = max(lazy, key=lambda spelling: self._mean(spelling, [label]))
            if (earned := self._mean(best, [label]) / self.weights[label]) >= NEARLY:
                yield Finding(
                    f"{label} can be earned by {best[0]}",
                    f"Completions such as {_short(self.examples[best])} get {earned:.3g} of 1. Check the column "
                    f"`{self.signatures[label].gold}`.",
                )

    def _telling_rewards(self) -> list[str]:
        """Those that pay the gold more than a wrong answer in the same form, and see more than the completion."""
        if not self.golds:
            return []
        seeing = [label for label, s in self.signatures.items() if s.wants_all or set(s.wants) - COMPLETION_FIELDS]
        gaps = {label: self._gain((GOLD, 0), label) for label in seeing if label in self.weights}
        # One that is not given the gold by name may differ by chance, so it must win on most rows.
        sure = (a for a in gaps if a in self.asking or 4 * self._wins([a]) >= 3 * len(self.rows))
        gaps = {label: gaps[label] for label in sure if gaps[label] > 0}
        return [label for label, gap in gaps.items() if gap >= SLIGHT * max(gaps.values())]

    def _asks_for_gold(self, reward: RewardSettings) -> bool:
        signature, field = self.signatures[reward.title], self.layout.answer_field
        if reward.implementation:  # a built-in that compares with the answer also checks golds
            return bool(signature.gold) and "answer" in signature.wants
        return "answer" in signature.wants or bool(field and find_column(str(field[0]), signature.wants))

    def _find_forms(self, prompts: Sequence[Prompt], golds: Golds) -> list[Form]:
        """The form that pays the gold best, and also a box if that does as well, since a box is read in its own way."""
        plain, totals = self._plain_form(), dict[Form, float]()

        def weigh(prompt: Prompt, forms: Sequence[Form]) -> Form:
            scores = self._score(prompt, [form.write(golds.written(prompt.problem, form)) for form in forms])
            totals.update({form: self._sum(s, list(self.weights)) for form, s in zip(forms, scores, strict=True)})
            return max(totals, key=totals.__getitem__)  # the simplest of equals

        for prompt in prompts[:2]:
            totals.clear()
            marked = [replace(plain, marker=marker) for marker in synthetic.markers(self.rewards)]
            best = weigh(prompt, [*marked, *(replace(form, whole=True) for form in marked[:2])])
            frames = synthetic.frames(self.rewards, f"{prompts[0].problem.content}\n{self.rendered}")
            best = weigh(prompt, [Form(m, frame, best.whole) for m in (best.marker, SLOT, BOX) for frame in frames])
            if totals[best] > 0 or time.monotonic() > self.deadline:  # or else this row may be an odd one
                break
        boxed = replace(best, marker=BOX)
        return [best, *[boxed] * (boxed != best and totals.get(boxed, 0) >= totals[best] > 0)]

    def _plain_form(self) -> Form:
        return Form(frame=f"{synthetic.THOUGHT}\n</think>\n{SLOT}") if synthetic.is_opened(self.rendered) else Form()

    def _score(self, prompt: Prompt, texts: Sequence[str]) -> list[Score]:
        """No completion is scored twice."""
        if new := [text for text in dict.fromkeys(texts) if (id(prompt), text) not in self.scored]:
            group = [replace(self._attempt(prompt, text), seed=len(self.scored) + n) for n, text in enumerate(new)]
            (scores,) = self.plan.scorer.score([group], Progress(0, self.plan.config.train.steps))
            self.scored |= {(id(prompt), text): score for text, score in zip(new, scores, strict=True)}
        return [self.scored[id(prompt), text] for text in texts]

    def _attempt(self, prompt: Prompt, text: str) -> RewardInput:
        tokenizer, stop = self.plan.model.tokenizer, self.plan.sampling.stop_token_ids[:1]
        text = text.encode(errors="replace").decode()
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        (attempt,) = reward_inputs(prompt, [((*ids, *stop), bool(stop))], tokenizer, stop, 0)
        if attempt.completion == text:
            return attempt
        # The tokenizer has lost or changed something, which is no fault of the rewards.
        return replace(attempt, completion=text, plain_completion=text, transcript=attempt.rendered_prompt + text)

    def _rendered(self, prompt: Prompt) -> str:
        return self._attempt(prompt, "").rendered_prompt

    def _refuse_broken(self) -> None:
        for label in self.layout.rewards:
            if all(label in score.failures for score in self.scored.values()):
                path = self.share.source.path
                raise InputError(f"The reward {label} failed on every trial completion of {path}. Mend it.")

    def _best(self) -> list[Spelling]:
        """Each policy's spelling that earns the most."""

        def earnings(spelling: Spelling) -> tuple[float, float]:
            return self._mean(spelling, self.telling), self._mean(spelling, list(self.weights))

        policies = dict.fromkeys(policy for policy, _ in self.examples)
        return [max((s for s in self.examples if s[0] == policy), key=earnings) for policy in policies]

    def _sum(self, score: Score, labels: Sequence[str]) -> float:
        return sum(self.weights[label] * (score.parts[label] or 0.0) for label in labels)

    def _mean(self, spelling: Spelling, labels: Sequence[str]) -> float:
        return fmean(self._sum(row[spelling], labels) for row in self.rows)

    def _gain(self, spelling: Spelling, label: str) -> float:
        return self._mean(spelling, [label]) - self._mean((WRONG, 0), [label])

    def _wins(self, labels: Sequence[str]) -> int:
        return sum(self._sum(row[GOLD, 0], labels) > self._sum(row[WRONG, 0], labels) for row in self.rows)

    def _parts(self, spelling: Spelling) -> str:
        def shown(label: str) -> str:
            if all(label in row[spelling].failures for row in self.rows):
                return "failed"
            values = [value for row in self.rows if (value := row[spelling].parts[label]) is not None]
            return f"{fmean(values):.3g}" if values else "unscored"

        return ", ".join(f"{reward.title} {shown(reward.title)}" for reward in self.rewards)


def _short(text: str) -> str:
    return repr(text if len(text) <= 48 else f"{text[:17]}…{text[-30:]}")
