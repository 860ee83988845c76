import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

import grpo
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import CurriculumSettings, Source
from grpo.config.sections import EvalSettings
from grpo.config.training import TrainSettings
from grpo.data.layout import TableLayout
from grpo.data.order import PromptOrder, derive_seed
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.data.verifiers import Verifiers
from grpo.rollout.batches import BatchSource
from grpo.rollout.curriculum import Curriculum
from grpo.rollout.groups import Group
from grpo.runs.checkpoints import Checkpoints, RunState
from grpo.sync.weights import WorkerOutdatedError
from rewards.records import Score
from rollout_workers.types import Sample, Sampling
from tests.support.rollouts import rollout_of
from tests.support.runs import read_jsonl, unexplained, write_jsonl
from tests.support.survival import Run, outcome, survival_config

SAMPLE = Sample((5,), (0.0,), "stop", 0)


def prompts(name, count):
    layout = TableLayout(
        name, "row", (), Source(path=name), ("right", "tidy"), None, None, verifiers=Verifiers(("right",))
    )
    return [Prompt(Problem(layout, n, f"{name}{n}", None, {}), [1]) for n in range(count)]


def group(prompt, *scores):
    scores = [s if isinstance(s, Score) else Score(s, {"right": s, "tidy": 1.0}) for s in scores]
    return Group(prompt, [rollout_of(SAMPLE, score) for score in scores])


def curriculum_of(sources, weights=(None,), per_step=2, passing=None, data="data", **settings):
    settings = CurriculumSettings(**{"retire_above": 0.75} | settings)
    return Curriculum(settings, EvalSettings(**passing or {}), PromptOrder(sources, weights, 0), per_step, data)


def batch_source(curriculum, rewards, **algorithm):
    """The real batches, from an engine that draws nothing. `rewards` gives a group's from its prompt and its seed."""

    def draw(prompts, _, seed_key):
        return [Group(prompt, [], derive_seed(*seed_key, n)) for n, prompt in enumerate(prompts)]

    def score(groups, *_):
        for each in groups:
            each.rollouts = group(each.prompt, *rewards(each.prompt.problem, each.seed)).rollouts

    return BatchSource(
        prompts=curriculum.order,
        sampler=SimpleNamespace(draw=draw),
        sampling=Sampling(samples=4, max_new_tokens=1, temperature=1.0, stop_token_ids=()),
        scorer=SimpleNamespace(score=score),
        algorithm=AlgorithmSettings(**algorithm),
        train=TrainSettings(prompts_per_step=curriculum.prompts_per_step),
        control=None,
        max_staleness=2,
        has_several_sources=False,
        timed=lambda _: contextlib.nullcontext(),
        curriculum=curriculum,
    )


def by_chance(problem, seed):
    return [float(derive_seed(seed, n) % 10 < 3 + problem.number % 7) for n in range(4)]


def drawn(batch):
    return [each.prompt.problem.content for each in batch.groups + batch.replaced]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("steps", "retired"),
    [
        ([[1, 1, 1, 1]], True),
        ([[1, 1, 1, 0]], False),  # at the limit, and not above it
        ([[0, 0, 0, 0], [1, 1, 1, 1]], True),  # what has been judged is forgotten
        ([[1, 1, 1]], False),
        ([[1, 1], [1, 1]], True),
        ([[1, 0], [1, 1], [1, 1]], False),
        ([[1, 1, None, None]], False),
        ([[1, 1, None, None], [None] * 4, [1, None, None, 1]], True),
        ([[1, 1, 1, 1, Score(1.0, {"right": None, "tidy": 1.0}), Score(None, {"right": 0.0})]], True),
        ([[1, 1, 1, Score(1.0, {"right": 1.0}, failures={"right": "timeout"})]], False),
        ([[Score(0.0, {"right": 1.0, "control": 0.0})] * 4], True),
        ([[Score(1.0, {"right": 0.0, "control": 1.0})] * 4], False),
    ],
)
def test_a_prompt_is_retired_by_the_pass_rate_of_its_latest_scored_samples(steps, retired):
    curriculum = curriculum_of([data := prompts("a", 3)])
    for scores in steps:
        curriculum.update([group(data[1], *scores)])
    assert curriculum.metrics() == {"curriculum/retired": retired, "curriculum/left": 3 - retired}
    assert (data[1] not in curriculum.order.take(3)) == retired


@pytest.mark.quick
def test_passing_means_what_it_does_in_an_evaluation_and_a_step_is_judged_as_one():
    data = prompts("a", 3)
    groups = [group(data[0], *[0.5] * 4), group(data[1], 0, 0, 0, 0), group(data[1], 1, 1, 1, 1)]
    for passing, retired in [({}, set()), ({"pass_threshold": 0.5}, {0}), ({"pass_reward": "tidy"}, {0, 1})]:
        (curriculum := curriculum_of([data], passing=passing)).update(groups)
        assert curriculum.order.retired == [retired]


@pytest.mark.quick
def test_the_prompts_that_are_left_keep_their_order_and_their_sources_share(notes):
    a, b, c = prompts("a", 40), prompts("b", 40), prompts("c", 40)
    curriculum = curriculum_of([a, b, c], [2, 1, 1], per_step=12)
    curriculum.update([group(prompt, 1, 1, 1, 1) for prompt in a[:20]])
    steps = [curriculum.order.take(12) for _ in range(10)]
    assert all(Counter(p.problem.layout.name for p in step) == {"a": 6, "b": 3, "c": 3} for step in steps)
    expected = [prompt for prompt in PromptOrder([a], [1], 0).take(120) if prompt not in a[:20]]
    assert [prompt for step in steps for prompt in step if prompt in a] == expected
    assert notes == []

    for solved in (b[:35], b[35:]):
        curriculum.update([group(prompt, 1, 1, 1, 1) for prompt in solved])
    assert Counter(p.problem.layout.name for p in curriculum.order.take(12)) == {"a": 8, "c": 4}
    assert len(notes) == 1
    assert "only 5 of the 40 prompts of b" in notes[0]


@pytest.mark.quick
@pytest.mark.parametrize("name", ["grpo", "dapo"])
def test_a_resume_from_any_step_draws_the_same_prompts_until_too_few_are_left(tmp_path, name):
    def start():
        return batch_source(curriculum_of([prompts("a", 3), prompts("b", 14)], [1, 1], 4), by_chance, name=name)

    def finish(source, step):
        while not source.is_exhausted:
            yield source.next(step := step + 1)

    steady = list(finish(start(), 0))
    solved = set()
    for batch in steady:
        assert not solved.intersection(drawn(batch))
        rewards = {content: [] for content in drawn(batch)}
        for each in batch.groups + batch.replaced:
            rewards[each.prompt.problem.content] += [rollout.score.total for rollout in each.rollouts]
        solved |= {content for content, values in rewards.items() if sum(values) > 0.75 * len(values)}
        assert batch.curriculum_metrics["curriculum/retired"] == len(solved)
    assert [batch.curriculum_metrics["curriculum/left"] < 4 for batch in steady[-2:]] == [False, True]

    checkpoints = Checkpoints(tmp_path)
    for step in (1, 4, len(steady) // 2, len(steady) - 1, len(steady)):
        batch = steady[step - 1]
        checkpoints.save(RunState(step, batch.data_positions, step, batch.curriculum), lambda _: None)
        (resumed := start()).resume(checkpoints.newest_intact().state)
        assert list(map(drawn, finish(resumed, step))) == list(map(drawn, steady[step:]))


@pytest.mark.quick
def test_sampling_ahead_draws_the_same_prompts_even_if_a_worker_is_lost():
    steady, ahead = (batch_source(curriculum_of([prompts("a", 7)]), by_chance) for _ in range(2))
    generate, step = ahead.sampler.draw, 0

    def lost(*_):
        raise WorkerOutdatedError

    while not steady.is_exhausted:
        step += 1
        ahead.sampler.draw = generate
        batch = ahead.next(step)
        ahead.sampler.draw = generate if step % 3 else lost
        ahead.sample_ahead(step)
        expected = steady.next(step)
        assert (drawn(batch), batch.curriculum) == (drawn(expected), expected.curriculum)
    assert step > 6
    assert (ahead.is_exhausted, ahead.buffer) == (True, {})


@pytest.mark.quick
def test_a_saved_state_is_judged_by_the_new_limit_and_is_dropped_with_its_data(notes):
    saved = curriculum_of([data := prompts("a", 30)], retire_above=0.5)
    saved.update([group(data[0], 1, 1, 1, 0), group(data[1], 1, 1, 1, 1)])
    (stricter := curriculum_of([data], retire_above=0.9)).restore(saved.state())
    assert (saved.order.retired, stricter.order.retired, notes) == ([{0, 1}], [{1}], [])
    (other := curriculum_of([data], data="other")).restore(saved.state())
    assert other.left == 30
    assert "starts again" in notes[0]


def curriculum_config(model, folder):
    """Half of the samples pass, so a group of four retires its prompt with a chance of 5 in 16."""
    config = yaml.safe_load((path := survival_config(model, folder)).read_text())
    sources = [
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": f"write digits. {name} {n}"} for n in range(count)])
        for name, count in (("few", 3), ("many", 7))
    ]
    config["data"]["train"] = [{"path": str(source), "weight": n + 1} for n, source in enumerate(sources)]
    config["data"]["curriculum"] = {"retire_above": 0.7}
    config["rollout"]["group_size"], config["train"]["steps"], config["eval"]["pass_threshold"] = 4, 40, 0.65
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.mark.slow
def test_a_killed_run_with_a_curriculum_resumes_to_the_bit_and_ends_when_it_runs_out(
    tiny, tmp_path, warm_processes, capfd
):
    config = curriculum_config(tiny(), tmp_path)
    with Run(config, tmp_path / "killed") as run:
        run.pause_at(6)
        run.process.kill()
    grpo.train(config, [f"output_dir={run.path}"], resume=True)
    assert "Resuming after step 4" in capfd.readouterr().err
    steady = grpo.train(config, [f"output_dir={tmp_path}/steady"])
    said, expected = capfd.readouterr().err, outcome(steady.output_dir)
    assert outcome(run.path) == expected

    left, last = [row["curriculum/left"] for row in steady.metrics], len(steady.metrics)
    assert left[3] < 10
    assert left[-1] < 3 <= left[-2]
    assert expected["weights"]
    assert steady.evaluations[-1]["step"] == last < 40
    assert "the curriculum has left only" in said
    assert f"the run ends after step {last}" in said
    assert unexplained(steady.metrics[0]) == []
    grpo.train(config, [f"output_dir={run.path}"], resume=True)
    assert outcome(run.path) == expected


@pytest.mark.slow
def test_a_control_that_samples_ahead_trains_on_every_batch_that_it_drew(tiny, tmp_path, warm_processes):
    overrides = ["max_staleness=2", "control=random", "algorithm.dynamic_sampling.enabled=true"]
    result = grpo.train(curriculum_config(tiny(), tmp_path), [*overrides, f"output_dir={tmp_path}/run"])
    solved = set()
    for row in result.metrics:
        passes = {}
        for sample in read_jsonl(result.output_dir / f"samples/step-{row['step']:06}.jsonl"):
            passes.setdefault(sample["prompt"], []).append(sample["rewards"]["noisy"] >= 0.65)
        assert not solved.intersection(passes)
        solved |= {prompt for prompt, passed in passes.items() if sum(passed) > 0.7 * len(passed)}
        assert row["curriculum/retired"] == len(solved)
    assert len(solved) > 7
    assert any(result.model_dir.glob("*.safetensors"))
