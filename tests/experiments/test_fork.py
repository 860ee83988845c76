"""`fork_at`, in real Ray and vLLM. test_ablation_survival.py has it killed and side by side."""

import contextlib
import json
import shutil

import pytest

import grpo
from grpo.experiments.ablation.command import run_ablation
from tests.support.ablations import BROKEN, noting_evaluations, summary_without_times, write_spec
from tests.support.runs import needs_vllm, read_jsonl
from tests.support.survival import outcome

pytestmark = needs_vllm
FIXED_REFERENCE = {"algorithm.reference": {"refresh_every": None, "mix": 1}}


def ablate(folder, *overrides, dry=False):
    with contextlib.chdir(folder):
        return run_ablation("spec.yaml", overrides, True, False, dry)


def test_an_arm_that_changes_nothing_is_the_run_that_was_never_forked(tiny, tmp_path, warm_processes):
    """At step 3 the reference and the adaptive β have moved, and no evaluation or checkpoint is due."""
    write_spec(tiny(), tmp_path, {"same": {}}, output_dir="out", seeds=[0], parallel=1, fork_at=3)
    with noting_evaluations() as steps:
        lines, succeeded = ablate(tmp_path)
    assert (succeeded, steps) == (True, [0, 2, 3, 4])
    run = tmp_path / "out" / "runs" / "same" / "seed-0"
    assert outcome(run) == outcome(grpo.train(run / "config.yaml", [f"output_dir={tmp_path}/whole"]).output_dir)
    (arm,) = summary_without_times(tmp_path / "out")["arms"]
    there = read_jsonl(tmp_path / "out" / "fork" / "seed-0" / "eval.jsonl")[-1]
    assert (arm["fork_at"], arm["at_fork"]["reward/mean"]["mean"]) == (there["step"], there["reward/mean"])
    assert [line.split("  ")[0] for line in lines[1:4]] == ["before training", "at the fork, step 3", "same"]
    with pytest.raises(grpo.InputError, match=r"fork_at: 3 in .*, 2 now"):
        ablate(tmp_path, "fork_at=2")


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"model.name": "another"}, "model.name is not that of the run"),
        ({"model.reference": "another"}, "model.reference is not that of the run"),
        ({"data.shuffle": False}, "data.shuffle is not that of the run"),
        ({"lora.rank": 2, **FIXED_REFERENCE}, "lora.rank is not that of the run"),
        (FIXED_REFERENCE, "would not get the original"),
        ({"train.steps": 3}, "fork_at is 3, and the run has 3 steps"),
    ],
)
def test_what_the_checkpoint_fixes_is_refused_before_any_training(tiny, tmp_path, arm, message):
    write_spec(tiny(), tmp_path, {"odd": arm}, output_dir="out", fork_at=3)
    with pytest.raises(grpo.InputError, match=f"(?s)odd, seed 0.*{message}"):
        ablate(tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def late_kl(tiny, tmp_path_factory, warm_processes):
    """The base has no KL term and no reference. The arm `on` learns nothing, so its weights stay the fork's."""
    folder = tmp_path_factory.mktemp("fork")
    kl = {"term": "k3-as-loss", "beta": 0.5, "schedule": "adaptive", "target": 0.01}
    arms = {"none": {}, "on": {"algorithm.kl": kl, "train.learning_rate": 0}}
    no_kl = {"term": "none", "measure": "auto", "schedule": "constant", "target": None}
    overrides = {"train.steps": 4, "eval.every": 2, "algorithm.kl": no_kl, **FIXED_REFERENCE}
    more = {"overrides": overrides, "controls": ["random"], "keep_checkpoints": False, "fork_at": 2}
    write_spec(tiny(), folder, arms, output_dir="out", seeds=[0], parallel=1, **more)
    assert ablate(folder)[1]
    return folder


@pytest.mark.slow
def test_a_kl_term_that_begins_at_the_fork_has_the_original_reference_and_its_own_beta(late_kl):
    run = late_kl / "out" / "runs" / "on" / "seed-0"
    before, _, first, _ = read_jsonl(run / "metrics.jsonl")
    assert "kl/mean" not in before
    assert first["kl/beta"] == 0.5
    assert first["kl/mean"] > 1e-4  # it would be 0 if the fork's weights were the reference
    _, at_fork, last = read_jsonl(run / "eval.jsonl")
    assert last["kl/per_sequence"] == pytest.approx(at_fork["kl/per_sequence"], rel=1e-4)


@pytest.mark.slow
def test_a_control_is_blind_from_the_fork_on_and_gains_are_measured_from_there(late_kl):
    runs = late_kl / "out" / "runs"
    metrics = read_jsonl(runs / "random" / "seed-0" / "metrics.jsonl")
    assert ["reward/control" in row for row in metrics] == [False, False, True, True]
    _, at_fork, last = (row["reward/mean"] for row in read_jsonl(runs / "none" / "seed-0" / "eval.jsonl"))
    found = summary_without_times(late_kl / "out")["controls"]
    gain = next(each["gain"] for each in found if (each["arm"], each["metric"]) == ("none", "reward/mean"))
    assert gain["mean"] == pytest.approx(last - at_fork)
    assert "minus that of the fork" in (late_kl / "out" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("lost", [False, True], ids=["the fork is kept", "the fork was deleted"])
def test_an_arm_that_is_added_later_starts_from_the_same_checkpoint(late_kl, lost):
    out = shutil.copytree(late_kl / "out", late_kl / f"more-{lost}")
    assert [path.relative_to(out).parts[0] for path in out.glob("**/checkpoints/*")] == ["fork"]
    if lost:
        shutil.rmtree(out / "fork")
        assert not any("fork" in line for line in ablate(late_kl, f"output_dir={out}", dry=True)[0])
    broken = {"rewards.1": {"function": "broken.py:broken", "on_failure": "stop"}}
    (late_kl / "broken.py").write_text("def broken(completion):\n    return 1 / 0\n")
    assert not ablate(late_kl, f"output_dir={out}", f"arms.new={json.dumps(broken)}")[1]
    with noting_evaluations() as steps:  # it has done no step of its own, so it may still be changed
        assert ablate(late_kl, f"output_dir={out}", "arms.new={}")[1]
    assert steps == [4]
    ours, theirs = (out / "runs" / arm / "seed-0" / "model" / "model.safetensors" for arm in ("new", "none"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_when_the_base_fails_its_arms_say_so(late_kl):
    assert not ablate(late_kl, "output_dir=failing", f"rewards.1={json.dumps(BROKEN['rewards.1'])}")[1]
    for run in summary_without_times(late_kl / "failing")["runs"]:
        assert run["status"] == "failed"
        assert run["error"].startswith("The base failed before step 2")
        assert "ZeroDivisionError" in run["error"]


@pytest.mark.slow
def test_a_fork_with_lora_a_teacher_a_plugin_and_a_curriculum_that_runs_out(tiny, tmp_path, warm_processes):
    """Every sample passes, so the curriculum retires 3 of the 12 prompts in each step."""
    (tmp_path / "mine.py").write_text("def advantage(rewards):\n    return rewards - rewards.median()\n")
    overrides = {"train.steps": 6, "eval.every": 0, "eval.max_prompts": 2, "eval.pass_threshold": 0, "lora.rank": 2}
    overrides |= {"teacher.name": str(tiny()), "algorithm.advantage": "mine.py:advantage", **FIXED_REFERENCE}
    overrides |= {"data.curriculum": {"retire_above": 0.5, "min_samples": 1}, "checkpoint.keep_best": None}
    other = shutil.copytree(tiny(), tmp_path / "other")
    (other / "config.json").write_text(json.dumps(json.loads((other / "config.json").read_text()) | {"note": 1}))
    arms = {"weight": {"teacher.weight": 0.5}, "other": {"teacher.name": str(other)}}
    more = {"overrides": overrides, "keep_checkpoints": False, "fork_at": 2}
    write_spec(tiny(), tmp_path, arms, output_dir="out", seeds=[0], parallel=1, **more)
    assert ablate(tmp_path)[1]
    metrics = read_jsonl(tmp_path / "out" / "runs" / "weight" / "seed-0" / "metrics.jsonl")
    assert [row["curriculum/left"] for row in metrics] == [9, 6, 3, 0]
    first = summary_without_times(tmp_path / "out")
    assert [note.partition(",")[0] for note in first["notes"] if "at the fork" in note] == [
        "other changes teacher.name at the fork"
    ]
    with noting_evaluations() as steps:  # the arms ended early and have no checkpoints, and yet they are finished
        assert ablate(tmp_path)[1]
    assert (steps, summary_without_times(tmp_path / "out")) == ([], first)
