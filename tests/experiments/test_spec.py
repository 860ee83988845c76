import pytest
import yaml

from grpo.config.loading import load_config
from grpo.errors import InputError
from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec, spec_names
from grpo.experiments.report.notes import fairness_notes
from grpo.experiments.report.study import differences

pytestmark = pytest.mark.quick
TERMS = {"none": {"algorithm.kl.term": "none"}, "k1": {"algorithm.kl.term": "k1-in-reward"}}


@pytest.fixture
def plan(tmp_path, monkeypatch, notes):
    """The spec is in specs/, and the current folder is the one above."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "specs").mkdir()

    def runs(*overrides, may_note=False, **spec):
        (tmp_path / "specs" / "a.yaml").write_text(yaml.safe_dump({"base": "quickstart"} | spec, sort_keys=False))
        notes.clear()
        planned = plan_runs(load_spec("specs/a.yaml", overrides))
        assert may_note or not notes
        return planned

    return runs


def configs(runs):
    return {run.arm: run.config for run in runs}


@pytest.mark.parametrize("name", spec_names())
def test_the_shipped_specs_are_fair(name, notes):
    runs = plan_runs(load_spec(name, []))
    assert not notes
    compared = ("supervised",) if name == "warm-up" else ("algorithm.", "control")
    assert [
        note for note in fairness_notes(configs(runs)) if name != "warm-up" or "their supervised training" not in note
    ] == []
    assert all(key.startswith(compared) for key in differences(configs(runs)))
    seeds = 2 if name == "word-problems-controls" else 3
    assert len({run.path for run in runs}) == len(runs) == seeds * len(configs(runs))


def test_an_arm_is_thinned_only_if_the_spec_asks_for_that(plan):
    runs = plan(arms={"whole": {}, "thinned": {"algorithm.thinning": True}}, seeds=[0])
    assert [run.config.thins for run in runs] == [False, True]


def test_a_control_is_the_baseline_arm_at_each_point_of_the_grid(plan):
    runs = plan(arms=TERMS, baseline="k1", controls=["random"], grid={"algorithm.kl.beta": [0.1, 0.2]}, seeds=[0])
    assert [(run.arm, run.baseline) for run in runs[3:]] == [(f"random,beta={b}", f"k1,beta={b}") for b in (0.1, 0.2)]
    assert differences({"arm": runs[2].config, "control": runs[4].config}) == {
        "control": {"arm": None, "control": "random"}
    }
    for spec, message in (
        ({"controls": ["shuffled"]}, "'random', 'format' or 'shuffled-images'"),
        ({"controls": ["random", "random"]}, "twice"),
        ({"controls": ["format"], "arms": {"format": {}}}, "Rename the arm"),
    ):
        with pytest.raises(InputError, match=message):
            plan(**spec)


def test_arms_that_differ_in_top_p_are_evaluated_alike(plan):
    runs = plan(arms={"cut": {"rollout.top_p": 0.9}, "whole": {}}, seeds=[0])
    assert {(run.config.eval_top_p, run.config.eval_top_k) for run in runs} == {(0.9, 256)}


def test_arms_times_grid_times_seeds(plan):
    runs = plan(arms={"k3": {}, "k1": TERMS["k1"]}, grid={"algorithm.kl.beta": [0.1, 0.2]}, seeds=[5, 3])
    assert [(r.config.algorithm.kl.term, r.config.algorithm.kl.beta, r.config.train.seed) for r in runs] == [
        (term, beta, seed) for seed in (5, 3) for term in ("k3-as-loss", "k1-in-reward") for beta in (0.1, 0.2)
    ]
    assert {run.arm: run.baseline for run in runs} == {
        "k3,beta=0.1": None,
        "k3,beta=0.2": "k3,beta=0.1",
        "k1,beta=0.1": "k3,beta=0.1",
        "k1,beta=0.2": "k3,beta=0.2",
    }


def test_an_arm_without_a_kl_term_is_not_run_for_each_beta(plan):
    betas = {"algorithm.kl.beta": [0.1, 0.2]}
    runs = plan(arms=TERMS | {"preset": {"algorithm.name": "dr_grpo"}}, grid=betas, seeds=[0], baseline="k1")
    assert [run.arm for run in runs] == ["none", "k1,beta=0.1", "k1,beta=0.2", "preset"]
    runs = plan(arms=TERMS, grid=betas | {"train.epochs": [1, 2]}, seeds=[0], baseline="k1")
    assert [(run.arm, run.baseline) for run in runs[:2]] == [
        (f"none,epochs={n}", f"k1,beta=0.1,epochs={n}") for n in (1, 2)
    ]
    runs = plan(grid={"algorithm.kl.term": ["none", "exact"]} | betas, seeds=[0])
    assert [run.arm for run in runs] == ["base,term=none", "base,term=exact,beta=0.1", "base,term=exact,beta=0.2"]
    with pytest.raises(InputError, match="or has no KL term"):
        plan(arms={"none": TERMS["none"]}, grid=betas)


def test_a_surrogate_of_ones_own_may_read_beta_and_is_run_for_each(plan):
    arms = {"own": TERMS["none"] | {"algorithm.surrogate": "mine.py:with_kl"}}
    runs = plan(arms=arms, grid={"algorithm.kl.beta": [0.1, 0.2]}, seeds=[0])
    assert [run.config.algorithm.kl.beta for run in runs] == [0.1, 0.2]
    assert fairness_notes(configs(runs)) == []


def test_arms_with_different_teachers_get_a_note(plan):
    arms = {"a": {}, "b": {"teacher.name": "org/larger"}}
    (note,) = fairness_notes(configs(plan(arms=arms, overrides={"teacher.name": "org/large"}, seeds=[0])))
    assert note == "The arms differ in teacher.name, so their KL to the teacher cannot be compared."


def test_an_older_ablation_keeps_its_run_for_each_beta(plan, tmp_path):
    (tmp_path / "ablation.json").write_text('{"format_version": 1, "runs": [{"arm": "none,beta=0.1"}]}')
    runs = plan(arms=TERMS, grid={"algorithm.kl.beta": [0.1, 0.2]}, seeds=[0], output_dir=str(tmp_path))
    assert "none,beta=0.1 and none,beta=0.2 have in effect the same settings." in fairness_notes(configs(runs))


def test_an_arm_that_sets_a_grid_key_is_run_once(plan):
    arms = {"k3": None, "off": {"algorithm": {"kl": {"beta": 0}}}}
    runs = plan(arms=arms, grid={"algorithm.kl.beta": [0.1, 0.2]}, seeds=[0], baseline="off")
    assert {run.arm: run.baseline for run in runs} == {"k3,beta=0.1": "off", "k3,beta=0.2": "off", "off": None}


def test_an_arm_that_sets_a_grid_key_is_compared_at_that_point(plan):
    runs = plan(arms={"a": {}, "b": {"algorithm.kl.beta": 0.2}}, grid={"algorithm.kl.beta": [0.1, 0.2]})
    assert runs[2].baseline == "a,beta=0.2"


def test_changing_or_adding_an_arm_leaves_the_others_as_they_were(plan, notes):
    before = plan(arms=TERMS, seeds=[0])
    more = ["arms.none={algorithm.kl.term: none}", "arms.new={algorithm.kl.measure: exact, eval.drift: false}"]
    assert plan(*more, arms=TERMS, seeds=[0], may_note=True)[:2] == before
    assert notes == ["the command line adds an arm, new."]


def test_a_nested_override_keeps_the_sections_other_keys(plan):
    config = plan(arms={"a": {"train": {"epochs": 2}}})[0].config
    assert (config.train.epochs, config.train.steps) == (2, load_config("quickstart").train.steps)


def test_the_command_line_reaches_the_spec_and_every_run(plan, notes):
    typed = [
        "seeds=[4]",
        "train.steps=3",
        "base.train.epochs=2",
        "arms.k1.train.epochs=5",
        "arms.new.model.dtype=float32",
    ]
    runs = plan(*typed, "grid.data.system_prompt=[a]", "baseline=k1", arms=TERMS, may_note=True)
    assert [(r.config.train.steps, r.config.train.epochs, r.seed) for r in runs] == [(3, 2, 4), (3, 5, 4), (3, 2, 4)]
    assert (runs[2].arm, runs[2].baseline) == ("new,system_prompt=a", "k1,system_prompt=a")
    assert plan("algorithm.kl.term=exact", arms=TERMS, may_note=True)[0].config.algorithm.kl.term == "none"
    assert "has no effect on none" in notes[0]


def test_a_path_is_relative_to_where_it_was_written(plan, tmp_path):
    (tmp_path / "bases").mkdir()
    base = {"model": {"name": "./model"}, "data": {"train": "b.csv"}, "rewards": ["math"], "output_dir": "ignored"}
    (tmp_path / "bases" / "b.yaml").write_text(yaml.safe_dump(base))
    arms = {"a": {}, "b": {"data.train": "s.csv"}}
    runs = plan(
        "arms.c.data.train=c.csv", base="../bases/b.yaml", arms=arms, seeds=[0], output_dir="out", may_note=True
    )
    found = [run.config.data.train[0].path for run in runs]
    assert found == [str(tmp_path / name) for name in ("bases/b.csv", "specs/s.csv", "c.csv")]
    assert load_spec("specs/a.yaml", []).output_dir == tmp_path / "specs" / "out"
    assert load_spec("specs/a.yaml", ["output_dir=007"]).output_dir == tmp_path / "007"


def test_every_arm_is_measured_in_the_same_way(plan):
    base = {"model": {"name": "m"}, "data": {"train": "arithmetic", "eval": "arithmetic"}, "rewards": ["math"]}
    arms = {"none": TERMS["none"], "hot": {"rollout.temperature": 1.5, "rollout.max_new_tokens": 9}}
    first, second = (run.config for run in plan(base=base, arms=arms, seeds=[0]))
    assert first.eval == second.eval
    assert (second.eval.temperature, second.eval.max_new_tokens, second.eval.samples) == (1, 256, 4)
    assert first.eval.drift
    assert plan("eval.pass_at=[2]", base=base)[0].config.eval.pass_at == [2]
    assert first.algorithm.kl.needs_reference
    assert not plan("algorithm.kl.measure=auto", base=base, arms=arms)[0].config.algorithm.kl.needs_reference


@pytest.mark.parametrize(
    ("arm", "note"),
    [
        ({"algorithm.name": "rloo"}, "β does not mean the same"),
        (
            {"algorithm.kl": {"term": "k1-in-reward", "enters": "before-baseline"}},
            "in a, it acts as β·8/7 and is multiplied",
        ),
        ({"algorithm.name": "gspo"}, "different numbers of updates"),
        ({"algorithm.kl.term": "k1-as-loss"}, "pulls towards nothing"),
        ({"algorithm.scale": "mean"}, "in b, it is multiplied by each group's mean reward"),
        ({"algorithm.whiten": True}, "in b, it is multiplied by the deviation of each batch's advantages"),
        ({"algorithm.advantage": "statistics:mean"}, "in b, it is weighed against statistics:mean"),
        ({"algorithm.baseline": "pass-at-k"}, "in b, it is weighed against the best of 4 samples"),
        ({"model.name": "other"}, "do not start from the same weights"),
        ({"train.prompts_per_step": 2}, "do not see the same prompts"),
        ({"rewards.0.weight": 2}, "not the same yardstick"),
        ({"eval.temperature": 0.5}, "not evaluated in the same way"),
        ({"eval.top_p": 0.5}, "not the policy's (b)"),
        ({"algorithm.reference.refresh_every": 5}, "held-out KL is to the original (b)"),
    ],
)
def test_what_is_not_comparable_is_said(plan, arm, note):
    assert note in "\n".join(fairness_notes(configs(plan(arms={"a": {}, "b": arm}))))


def test_any_name_gets_a_folder_of_its_own_inside_the_ablation(plan):
    runs = plan(arms=dict.fromkeys(["../up", "__up", "=1+1", "a/b", "a b", "β", "x" * 300, ".."]), seeds=[0])
    assert len({run.path for run in runs}) == len(runs)
    assert all(len(parts := run.path.split("/")) == 3 and parts[1][0] not in ".=-" for run in runs)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"arms": {"a": {}, "b": {"algorithm.kl.trem": "none"}}}, r"(?s)arm b.*nearest valid one is algorithm.kl.term"),
        ({"grid": {"algorithm.kl.beta": [0.1, -1]}}, "arm base,beta=-1"),
        ({"grid": {"algorithm.kl.beta": 0.1}}, "grid.algorithm.kl.beta: should be a valid list"),
        ({"arms": {"a": {"train.seed": 1}}}, "Use `seeds`"),
        ({"arms": {"a": {}, "A": {}}}, "share a folder"),
        ({"arms": {False: {}}}, "Put it in quotes"),
        ({"arms": ["a", "b"]}, "arms: should be a valid dict"),
        ({"arms": TERMS, "grid": {"algorithm.kl.term": ["exact"]}}, "every arm sets this key"),
        ({"grid": {"rewards.1": [{"name": "http", "url": "http://localhost/?api_key=abc12345"}]}}, "holds a secret"),
        ({"base": "~nobody9/" + "x" * 300}, "neither a config file"),
        ({"seeds": 3}, r"A list, as in \[0, 1, 2\]"),
        ({"seeds": [1, 1]}, "seeds: 1 is there twice"),
        ({"seed": [1]}, "nearest is seeds"),
        ({"baseline": "x"}, "not an arm"),
        ({"base": "quikstart"}, "nearest recipe is quickstart"),
    ],
)
def test_a_bad_spec_is_refused_by_name(plan, spec, message):
    with pytest.raises(InputError, match=message):
        plan(**spec)
