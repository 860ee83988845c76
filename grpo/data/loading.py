"""Loads a config's prompts: reads each source, holds out evaluation data, and drops rows that cannot be used."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, zip_longest

from grpo.config.data import TASKSET_PREFIX, DataSettings, Source, is_rating
from grpo.data.columns import keep_rows
from grpo.data.layout import TableLayout, environment_of
from grpo.data.overlap import evaluated_rows, fingerprint
from grpo.data.problems import Problem, read_problems, texts
from grpo.data.prompts import Prompt, PromptEncoder
from grpo.data.sources import read_source, read_taskset
from grpo.data.unseen import refuse_same_prompts, rows_with_media
from grpo.errors import InputError, logger
from rewards.scorer import Scorer
from rewards.user_code import UserCode
from rollout_workers.gc_pause import gc_paused

# No token has more characters than this, so a far too long text can be dropped without tokenizing it.
LONGEST_TOKEN = 200
EVALUATED = "a prompt that is evaluated on"
MEDIA = "an image or other media that the model would never see"


@dataclass
class PromptSet:
    """The prompts that one source gives to training, or to evaluation."""

    source: Source
    problems: list[Problem]  # every row that `data.keep` left
    prompts: list[Prompt] = field(default_factory=list)  # the problems that are used, tokenized
    dropped: dict[Problem, str] = field(default_factory=dict)  # the others, each with the reason
    left_out: int = 0  # the number of rows that `data.keep` removed
    unrated: set[Problem] = field(default_factory=set)  # the problems that fail its conditions on a pass rate
    shuffled: list[Prompt] = field(default_factory=list)  # for the control: the prompts, with other rows' images

    @property
    def trained_on(self) -> list[Prompt]:
        return self.shuffled or self.prompts


@gc_paused()
def read_prompt_sets(data: DataSettings, code: UserCode, training: bool) -> tuple[list[PromptSet], list[PromptSet]]:
    """The sets for training and those for evaluation. They have no prompts until `prepare` is called on them."""
    train_sources = data.sources(held_out=False) if training or data.eval_fraction else []
    train = [_read(source, data, code, held_out=False) for source in train_sources]
    held_out = [_read(source, data, code, held_out=True) for source in data.sources(held_out=True)]
    if data.eval_fraction:
        held_out = _hold_out(train, data.eval_fraction, data.hold_out_by)
    for one in train if training else []:  # only now, or the filter would choose the held-out prompts too
        _leave_out_unrated(one)
    return train if training else [], held_out


def without_evaluated(train: list[PromptSet], held_out: list[PromptSet], by: str) -> list[PromptSet]:
    """Drops the training rows that are evaluated on, and returns the sets that have a row left."""
    for one in train:
        same = {p for other in held_out for p in evaluated_rows(one.problems, other.problems, by)}
        one.dropped |= {problem: EVALUATED for problem in one.problems if problem in same}
    left = [one for one in train if len(one.dropped) < len(one.problems)]
    if train and not left:
        raise InputError(
            "No training row is left once those of data.eval are taken out, as it has every one of their prompts. "
            "Give other rows as data.eval, or set it to null and hold some out with data.eval_fraction."
        )
    for one in (one for one in train if one.dropped):
        logger.warning(
            f"Took {len(one.dropped):,} of {len(one.problems):,} rows out of training, as data.eval has their "
            f"prompts: {locations(list(one.dropped))}."
        )
    return left


def check_rewarded(sets: Sequence[PromptSet]) -> None:
    """The config cannot tell whether an environment gives a reward, as that is known only once it has loaded."""
    for layout in (one.problems[0].layout for one in sets if one.problems):
        if not layout.is_rewarded:
            raise InputError(
                f"Nothing would score the episodes of {layout.name}: its environment gives no reward, as is so with "
                "plain tools. Give it one under `rewards`, with a weight that is not 0."
            )


def keep_first(sets: list[PromptSet], count: int | None) -> list[PromptSet]:
    """Keeps `count` problems in all, taken from each set in turn."""
    in_turn = filter(None, chain.from_iterable(zip_longest(*(one.problems for one in sets))))
    kept = set(islice(in_turn, count))
    cut = (replace(one, problems=[problem for problem in one.problems if problem in kept]) for one in sets)
    return [one for one in cut if one.problems]


def prepare(prompt_set: PromptSet, encoder: PromptEncoder, scorer: Scorer, max_tokens: int | None) -> None:
    """Fills in the set's `prompts`. A problem is dropped if a reward cannot read its answer, or if it is too long."""
    problems, dropped, path = prompt_set.problems, prompt_set.dropped, prompt_set.source.path

    def drop(bad: Sequence[Problem], fault: str, fix: str) -> None:
        dropped.update(dict.fromkeys(bad, fault))
        if len(dropped) == len(problems):
            which = "Every row" if len(bad) == len(problems) else "Every remaining row"
            raise InputError(f"{which} of {path} has {fault}. {fix}")
        if bad:
            logger.warning(f"Dropped {len(bad):,} of {len(problems):,} rows, for {fault}: {locations(bad)}. {fix}")

    if not problems:
        raise InputError(f"data.eval_fraction leaves no row of {path} for training. Lower it.")
    rewards = problems[0].layout.rewards
    fix = "Name a column of images as data.image_field. If the task needs none, make that false and remove any marker."
    drop(rows_with_media(problems, scorer), MEDIA, fix)
    unreadable = scorer.unreadable(rewards, [(problem.answer, problem.cells, problem.content) for problem in problems])
    if (environment := problems[0].layout.environment) and "answer" in environment.description.needs:
        unreadable |= {i: "answer" for i, problem in enumerate(problems) if problem.answer is None}
    for name in dict.fromkeys(unreadable.values()):
        fix = "Check data.answer_field." if name == "answer" else "docs/rewards.md says what it must hold."
        fix = f"{scorer.gold_advice(rewards)} {fix}".lstrip()
        fault = "a missing or unreadable answer" if name == "answer" else f"a missing or unreadable `{name}`"
        drop([problems[i] for i, column in unreadable.items() if column == name], fault, fix)

    show_tools(problems[0].layout, encoder)
    limit = max_tokens or float("inf")
    usable = [problem for problem in problems if problem not in dropped]
    plausible = [problem for problem in usable if sum(map(len, texts(problem.content))) <= LONGEST_TOKEN * limit]
    for note in encoder.unused_variables(usable) + encoder.unused_tools(plausible):
        logger.warning(note)
    prompt_set.prompts = [prompt for prompt in encoder.encode(plausible) if len(prompt.token_ids) <= limit]
    fitting = {prompt.problem for prompt in prompt_set.prompts}
    drop(
        [problem for problem in usable if problem not in fitting],
        f"a prompt of over {max_tokens} tokens",
        "The limit is data.max_prompt_tokens, or the model's context less max_new_tokens.",
    )
    refuse_same_prompts(prompt_set.prompts, scorer)


def show_tools(layout: TableLayout, encoder: PromptEncoder) -> None:
    """Tells the encoder of the environment of the table's source, if it has one."""
    if environment := layout.environment:
        encoder.use_tools(layout.source, environment.description.tools, environment.settings.tool_format)


def _read(source: Source, data: DataSettings, code: UserCode, held_out: bool) -> PromptSet:
    environment = environment_of(source, code.environments)
    if environment and source.path.startswith(TASKSET_PREFIX):
        tables = [read_taskset(source, environment, held_out)]
    else:
        tables = read_source(source, data, held_out)
    rows = sum(len(table.rows) for table in tables)
    ratings = {name: rule for name, rule in (source.keep or {}).items() if is_rating(name) and not held_out}
    if others := {name: rule for name, rule in (source.keep or {}).items() if name not in ratings}:
        kept = (keep_rows(table, others) for table in tables)
        if not (tables := [table for table in kept if table.rows]):
            raise _none_kept(source)
    found = PromptSet(source, [])
    for table in tables:
        found.problems += (problems := read_problems(table, source, code))
        if ratings:
            rated = {number for number, _ in keep_rows(table, ratings).rows}
            found.unrated |= {problem for problem in problems if problem.number not in rated}
    found.left_out = rows - len(found.problems)
    return found


def _leave_out_unrated(one: PromptSet) -> None:
    kept = [problem for problem in one.problems if problem not in one.unrated]
    if one.problems and not kept:
        raise _none_kept(one.source)
    one.problems, one.left_out = kept, one.left_out + len(one.problems) - len(kept)


def _none_kept(source: Source) -> InputError:
    return InputError(f"data.keep: no row of {source.path} meets {source.keep}. Change it, or set it to null.")


def _hold_out(train: list[PromptSet], fraction: float, by: str) -> list[PromptSet]:
    """Moves problems out of `train`. They are chosen by hash, so the seed, row order and duplicates play no part."""
    chosen: set[bytes] = set()
    for one in train:
        distinct = sorted({fingerprint(problem, by) for problem in one.problems})
        if len(distinct) < 2:
            name = one.problems[0].layout.name
            raise InputError(f"data.eval_fraction: {name} has one prompt, so none can be held out.")
        chosen.update(distinct[: min(max(round(len(distinct) * fraction), 1), len(distinct) - 1)])
    held_out = [PromptSet(one.source, [p for p in one.problems if fingerprint(p, by) in chosen]) for one in train]
    for one in train:
        one.problems = [p for p in one.problems if fingerprint(p, by) not in chosen]
    return held_out


def locations(problems: Sequence[Problem]) -> str:
    """Where the first ten are, as in `a.jsonl, lines 3, 4`."""
    files = []
    for layout, run in groupby(problems[:10], lambda problem: problem.layout):
        numbers = [str(problem.number) for problem in run]
        files.append(f"{layout.name}, {layout.unit}{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}")
    return "; ".join(files) + (", …" if len(problems) > 10 else "")
