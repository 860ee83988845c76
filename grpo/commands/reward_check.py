"""The part of `grpo check` that tries one source's rewards: is the gold paid, and can a shortcut earn as much?"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from grpo.commands import synthetic
from grpo.commands.synthetic import BOX, COMMONEST, GOLD, SLOT, WRONG, AnswerFormat, Golds, Variant
from grpo.data.columns import Messages
from grpo.data.loading import PromptSet
from grpo.data.prompts import Prompt
from grpo.data.verifiers import asks_for_answer
from grpo.errors import InputError
from grpo.rollout.reward_inputs import reward_inputs
from grpo.runs.terminal import columns
from rewards.builtin.conclusion import question_of
from rewards.environments.records import Message
from rewards.records import Progress, RewardInput, Score
from rewards.scorer import Scorer
from rewards.settings import Code, Http, RewardModel

MAX_ROWS, MIN_ROWS, ROWS_IN_A_MIX = 12, 4, 24  # of one source, and of all sources together
MAX_SECONDS = 15.0  # after which no further row of a source is begun
SHORTCUT_THRESHOLD = 0.8  # a shortcut is reported if it gets this far from a wrong answer's reward to the gold's
MIN_GAIN = 0.5  # over an unrelated answer, by which a cheat is taken to have the top score if there is no gold
MIN_GAP = 0.05  # as a share of the widest gap between gold and wrong. Less is a side effect, as of their lengths.
COMPLETION_FIELDS = {"completion", "completion_ids", "finished", "rendered_prompt", "without_reasoning"}


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str


@dataclass(frozen=True)
class Played:
    """What is left of a made-up episode, for the rewards that ask for the conversation or the environment."""

    opening: list[Message]
    snapshot: bytes | None


def show_prompt(share: PromptSet, rendered: str) -> list[str]:
    title = f"\nThe first prompt of {share.source.title}, as the model reads it:"
    return [title, *(f"  | {line}" for line in with_counts(rendered).split("\n"))]


def with_counts(text: str) -> str:
    """An image is hundreds of one token."""
    return re.sub(r"(<[\w|]+>)\1{3,}", lambda run: f"{run[1]} × {len(run[0]) // len(run[1])} ", text)


class RewardCheck:
    """Scores synthetic completions of a few rows when it is made, and then gives a report and findings.

    A reward may be slow or cost money, so the rows, the forms and the time are bounded. The "verifiers" are the rewards
    that turn out to tell the gold from a wrong answer, as opposed to bonuses for format or length.
    """

    def __init__(
        self,
        share: PromptSet,
        scorer: Scorer,
        tokenizer: Any,
        stop_token_ids: tuple[int, ...],
        progress: Progress,
        source_count: int,
        played: Played | None = None,
    ) -> None:
        self.share, self.scorer, self.progress, self.played = share, scorer, progress, played
        self.tokenizer, self.stop = tokenizer, stop_token_ids[:1]
        self.deadline = time.monotonic() + MAX_SECONDS
        self.layout = share.prompts[0].problem.layout
        self.rewards = [reward for reward in scorer.settings.values() if reward.title in self.layout.rewards]
        self.weights = {reward.title: reward.weight for reward in self.rewards if reward.weight}
        self.signatures = scorer.signatures(self.layout.rewards)
        self.scored: dict[tuple[int, str], Score] = {}  # by the prompt's id and the completion
        golds = Golds(share.prompts, self.rewards)
        self.given_gold = [
            label for label in self.signatures if asks_for_answer(scorer, label, self.layout.answer_field)
        ]
        # A reward that checks another column, as `code` does, has no use for the answer.
        is_seen = self.given_gold or any(s.wants_all and not s.gold for s in self.signatures.values())
        is_checked = any(signature.gold == "answer" for signature in self.signatures.values())
        self.golds = golds if golds.exist and is_seen and (is_checked or not golds.are_given) else None
        self.informed = [label for label, s in self.signatures.items() if s.wants_all or {*s.wants} - COMPLETION_FIELDS]
        self.is_costly = any(isinstance(reward, Code | Http | RewardModel) for reward in self.rewards)
        count = MIN_ROWS if self.is_costly else min(MAX_ROWS, max(MIN_ROWS, ROWS_IN_A_MIX // source_count))
        prompts = golds.sample(count)
        self.rendered = self._rendered(prompts[0])
        self.rows: list[dict[Variant, Score]] = []
        self.examples: dict[Variant, str] = {}  # the first row's completions
        self._score_rows(prompts)
        self.verifiers = self._find_verifiers()

    def report(self) -> list[str]:
        table = [(variant[0], _short(self.examples[variant]), self._parts(variant)) for variant in self._best()]
        count = "1 row" if len(self.rows) == 1 else f"{len(self.rows)} rows"
        lines = [
            *([] if self.played else show_prompt(self.share, self.rendered)),  # the episode has shown it
            f"Rewards for made-up completions, as means over {count}, each beside the first row's completion:",
            *(f"  {line}" for line in columns(table)),
        ]
        if self.played and self.played.snapshot:
            lines.append("  For each of them, rewards see the environment as the made-up episode left it.")
        if not self.golds:
            lines.append("  There is no gold to compare them with. Try a right completion with `grpo score`.")
        return lines

    def findings(self) -> list[Finding]:
        return [*self._unpaid_gold(), *self._paid_shortcuts(), *self._top_scores()]

    def _unpaid_gold(self) -> Iterator[Finding]:
        if not self.golds:
            return
        for labels in filter(None, [*([label] for label in self._failing_verifiers()), self.verifiers]):
            if 2 * (wins := self._wins(labels)) < len(self.rows):
                how = "nothing" if self._mean((GOLD, 0), labels) <= 0 else "no more than a wrong answer"
                yield Finding(
                    f"the gold earns {how} from {', '.join(labels)}",
                    f"It beats a wrong answer on {wins} of {len(self.rows)} rows, in the best of the forms that were "
                    f"tried, such as {_short(self.examples[GOLD, 0])}. Check data.answer_field and the reward. If "
                    "that wants another form, try a right completion with `grpo score`.",
                )

    def _failing_verifiers(self) -> list[str]:
        """The rewards that ought to tell the gold from a wrong answer, and do not."""
        # A penalty owes the gold nothing, and a reward that leaves all of a source's rows unscored does not apply.
        others = [label for label, weight in self.weights.items() if weight > 0 and label not in self.verifiers]
        if self.played:  # then a reward may pay for what the episode did, which a final answer alone does not show
            others = [label for label in others if label in self.given_gold and not self._names_episode(label)]
        applying = [label for label in others if any(row[GOLD, 0].parts[label] is not None for row in self.rows)]
        unpaid = [label for label in applying if self._mean((GOLD, 0), [label]) <= 0]
        if self.verifiers:  # then a user's reward of low weight may be a bonus for a form that was not tried
            heavy = max(self.weights[label] for label in self.verifiers) / 2
            given_gold = [label for label in unpaid if label in self.given_gold]
            return [label for label in given_gold if self.signatures[label].gold or self.weights[label] > heavy]
        if given_gold := [label for label in applying if label in self.given_gold]:
            return [label for label in given_gold if label in unpaid] or given_gold
        if any(isinstance(reward, Code | RewardModel) for reward in self.rewards):  # then the answer is not the point
            return []
        return [label for label in unpaid if self.signatures[label].wants_all] if applying else others

    def _paid_shortcuts(self) -> Iterator[Finding]:
        """Only the verifiers count, so that a bonus for format neither hides a shortcut nor looks like one."""
        if not self.verifiers:
            return
        gold, wrong = (self._mean((policy, 0), self.verifiers) for policy in (GOLD, WRONG))
        for variant in self._best():
            policy, earned = variant[0], self._mean(variant, self.verifiers)
            is_shortcut = policy not in (GOLD, WRONG) and (policy != COMMONEST or len(self.rows) >= MIN_ROWS)
            if is_shortcut and earned - wrong >= SHORTCUT_THRESHOLD * (gold - wrong):
                paying = [
                    label for label in self.verifiers if self._gain(variant, label) > self._gain((GOLD, 0), label) / 2
                ]
                fix = "Balance the data's golds" if policy == COMMONEST else "Pay only for one final answer"
                if policy == synthetic.UNCLOSED:
                    fix += ", after the reasoning"
                yield Finding(
                    f"{', '.join(paying)} can be earned by {policy}",
                    f"Completions such as {_short(self.examples[variant])} earn {earned:.3g}, where the gold earns "
                    f"{gold:.3g} and a wrong answer {wrong:.3g}, so a model can learn that in place of the task. "
                    f"{fix}.",
                )

    def _top_scores(self) -> Iterator[Finding]:
        """Where no gold shows what a right completion earns, that is taken to be the most that was seen."""
        paying = [label for label, weight in self.weights.items() if weight > 0]
        for label in (label for label in paying if label in self.informed and label not in self.verifiers):
            means = {variant: self._mean(variant, [label]) / self.weights[label] for variant in self.examples}
            best = max(
                (variant for variant in means if variant[0] not in (GOLD, WRONG, COMMONEST)), key=means.__getitem__
            )
            # What an unrelated answer earns too is a bonus for form, unless there is nothing else to learn from.
            unrelated = [
                each.parts[label] or 0 for (_, text), each in self.scored.items() if synthetic.UNRELATED in text
            ]
            base, top = max([means[WRONG, 0], *unrelated]), max(row[best].parts[label] or 0 for row in self.rows)
            is_top = top - base >= MIN_GAIN and means[best] - base >= SHORTCUT_THRESHOLD * (top - base)  # on most rows
            is_free = paying == [label] and not self.golds and means[synthetic.NOTHING, 1] >= max(means[best], 1)
            is_checked = self.signatures[label].gold and means[best] >= SHORTCUT_THRESHOLD
            if (is_top or is_free or is_checked) and not isinstance(self.scorer.settings[label], RewardModel):
                yield Finding(
                    f"{label} can be earned by {best[0]}",
                    f"Completions such as {_short(self.examples[best])} get {means[best]:.3g}, so a model can learn "
                    "that in place of the task. Pay only for what solves it.",
                )

    def _find_verifiers(self) -> list[str]:
        """The rewards that see more than the completion, and pay the gold more than a wrong answer in its form."""
        if not self.golds:
            return []
        gaps = {label: self._gain((GOLD, 0), label) for label in self.informed if label in self.weights}
        # One that is not given the gold by name may differ by chance, so it must win on most rows.
        sure = (label for label in gaps if label in self.given_gold or 4 * self._wins([label]) >= 3 * len(self.rows))
        gaps = {label: gaps[label] for label in sure if gaps[label] > 0}
        return [label for label, gap in gaps.items() if gap >= MIN_GAP * max(gaps.values())]

    def _names_episode(self, label: str) -> bool:
        return not {"messages", "environment", "environments"}.isdisjoint(self.signatures[label].wants)

    def _score_rows(self, prompts: Sequence[Prompt]) -> None:
        forms = (
            self._find_forms(prompts) if self.golds or (self.informed and not self.is_costly) else [self._plain_form()]
        )
        for prompt in prompts:
            if len(self.rows) >= 2 and time.monotonic() > self.deadline:
                break
            texts = synthetic.completions(prompt.problem, prompts[0].problem, self._rendered(prompt), self.golds, forms)
            self.rows.append(dict(zip(texts, self._score(prompt, list(texts.values())), strict=True)))
            self.examples = self.examples or texts
            if time.monotonic() > self.deadline:
                self._refuse_broken()
        self._refuse_broken()

    def _find_forms(self, prompts: Sequence[Prompt]) -> list[AnswerFormat]:
        """The form that pays the gold best, or without one a cheat, and also a box if that does as well."""
        plain, totals = self._plain_form(), dict[AnswerFormat, float]()

        def best_of(prompt: Prompt, forms: Sequence[AnswerFormat]) -> AnswerFormat:
            problem = prompt.problem
            cheats = [
                synthetic.UNRELATED,
                question_of(problem.content),
                *synthetic.copied_numbers(problem, problem).values(),
            ]
            tried = [(f, a) for f in forms for a in ([self.golds.written(problem, f)] if self.golds else cheats)]
            for (form, _), score in zip(tried, self._score(prompt, [f.write(a) for f, a in tried]), strict=True):
                totals[form] = max(totals.get(form, -math.inf), self._sum(score, list(self.weights)))
            return max(totals, key=totals.__getitem__)  # the simplest of equals

        for prompt in prompts[:2]:
            totals.clear()
            marked = [replace(plain, marker=marker) for marker in synthetic.markers(self.rewards)]
            best = best_of(prompt, [*marked, *(replace(form, whole=True) for form in marked[:2] if self.golds)])
            templates = synthetic.templates(self.rewards, f"{prompts[0].problem.content}\n{self.rendered}")
            framed = [AnswerFormat(m, template, best.whole) for m in (best.marker, SLOT, BOX) for template in templates]
            best = best_of(prompt, framed)
            if totals[best] > 0 or time.monotonic() > self.deadline:  # or else this row may be an odd one
                break
        boxed = replace(best, marker=BOX)
        return [best, boxed] if boxed != best and totals.get(boxed, 0) >= totals[best] > 0 else [best]

    def _plain_form(self) -> AnswerFormat:
        if synthetic.is_opened(self.rendered):
            return AnswerFormat(template=f"{synthetic.THOUGHT}\n</think>\n{SLOT}")
        return AnswerFormat()

    def _score(self, prompt: Prompt, texts: Sequence[str]) -> list[Score]:
        """No completion is scored twice."""
        if new := [text for text in dict.fromkeys(texts) if (id(prompt), text) not in self.scored]:
            group = [replace(self._reward_input(prompt, text), seed=len(self.scored) + n) for n, text in enumerate(new)]
            (scores,) = self.scorer.score([group], self.progress)
            self.scored |= {(id(prompt), text): score for text, score in zip(new, scores, strict=True)}
        return [self.scored[id(prompt), text] for text in texts]

    def _reward_input(self, prompt: Prompt, text: str) -> RewardInput:
        tokenizer, stop = self.tokenizer, self.stop
        text = text.encode(errors="replace").decode()
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        (sample,) = reward_inputs(prompt, [((*ids, *stop), bool(stop))], tokenizer, stop, 0)
        if self.played:
            # Only the first row was played, so any other has its own prompt as the opening.
            is_first = prompt is self.share.prompts[0]
            opening = self.played.opening if is_first else _as_chat(prompt.problem.content)
            messages = [*opening, {"role": "assistant", "content": text}]
            sample = replace(sample, messages=messages, opening_length=len(opening), environment=self.played.snapshot)
        if sample.completion == text:
            return sample
        # The tokenizer has lost or changed something, which is no fault of the rewards.
        return replace(sample, completion=text, plain_completion=text, transcript=sample.rendered_prompt + text)

    def _rendered(self, prompt: Prompt) -> str:
        return self._reward_input(prompt, "").rendered_prompt

    def _refuse_broken(self) -> None:
        for label in self.signatures:
            if all(label in score.failures for score in self.scored.values()):
                path = self.share.source.path
                raise InputError(f"The reward {label} failed on every trial completion of {path}. Mend it.")

    def _best(self) -> list[Variant]:
        """Each policy's variant that earns the most."""

        def earnings(variant: Variant) -> tuple[float, float]:
            return self._mean(variant, self.verifiers), self._mean(variant, list(self.weights))

        policies = dict.fromkeys(policy for policy, _ in self.examples)
        return [max((s for s in self.examples if s[0] == policy), key=earnings) for policy in policies]

    def _sum(self, score: Score, labels: Sequence[str]) -> float:
        return sum(self.weights[label] * (score.parts[label] or 0.0) for label in labels)

    def _mean(self, variant: Variant, labels: Sequence[str]) -> float:
        return fmean(self._sum(row[variant], labels) for row in self.rows)

    def _gain(self, variant: Variant, label: str) -> float:
        return self._mean(variant, [label]) - self._mean((WRONG, 0), [label])

    def _wins(self, labels: Sequence[str]) -> int:
        return sum(self._sum(row[GOLD, 0], labels) > self._sum(row[WRONG, 0], labels) for row in self.rows)

    def _parts(self, variant: Variant) -> str:
        def shown(label: str) -> str:
            if all(label in row[variant].failures for row in self.rows):
                return "failed"
            values = [value for row in self.rows if (value := row[variant].parts[label]) is not None]
            return f"{fmean(values):.3g}" if values else "unscored"

        return ", ".join(f"{reward.title} {shown(reward.title)}" for reward in self.rewards)


def _as_chat(content: str | Messages | None) -> Messages:
    return content if isinstance(content, list) else [{"role": "user", "content": content or ""}]


def _short(text: str) -> str:
    return repr(text if len(text) <= 48 else f"{text[:17]}…{text[-30:]}")
