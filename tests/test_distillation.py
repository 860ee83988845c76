"""Runs with a teacher, from their config to their report."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.commands.check import run_check
from grpo.config.loading import load_config
from grpo.experiments.report.command import run_report
from grpo.preflight.memory import estimate
from grpo.runs.progress import Display, Health
from tests.support.episodes import game_config, player
from tests.support.runs import plan_for, read_jsonl, tiny_config, unexplained
from tests.support.survival import outcome
from tests.support.tiny import TOKENS, make_tokenizer

TEACHER = {"architecture": "llama", "hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 72}


@pytest.fixture
def config(tiny, tmp_path):
    """It has no rewards, and groups of one."""
    config = tiny_config(tiny(), tmp_path) | {"teacher": {"name": str(tiny(**TEACHER))}}
    del config["rewards"]
    config["rollout"]["group_size"], config["train"]["prompts_per_step"] = 1, 8
    return config


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "term"),
    [
        ([], "none"),
        (["algorithm.name=rloo", "algorithm.kl.measure=estimates"], "none"),
        (["algorithm.kl.beta=0.1"], "k3-as-loss"),
        (["algorithm.kl.term=k1-in-reward"], "k1-in-reward"),
        (["algorithm.kl.level=null"], "none"),
        (["rewards=[math]", "teacher.weight=0"], "k3-as-loss"),
        (["algorithm.kl={term: k1-in-reward, enters: after-scaling}", "rollout.group_size=1"], "k1-in-reward"),
    ],
)
def test_a_student_has_a_kl_term_only_if_it_asks_for_one(overrides, term):
    assert load_config("distillation", overrides).algorithm.kl.term == term


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "rewards: required"),
        (["teacher=null", "rewards=[math]", "rollout.group_size=1"], "rollout.group_size"),
        (["teacher.kl=exact", "algorithm.kl.term=exact"], "cannot go with an exact KL"),
        (
            ["algorithm.kl={term: k1-in-reward, enters: before-baseline}", "rollout.group_size=1"],
            "would cancel the KL penalty",
        ),
        (["algorithm.advantage=mine.py:advantage"], "use algorithm.surrogate"),
        (["teacher.weight=0"], "nothing to learn"),
        (["algorithm.name=dapo"], "would replace every group"),
        (["control=random"], "from its teacher alone"),
        (["data.curriculum.retire_above=0.9"], "needs a reward"),
        (["checkpoint.keep_best=pass@1"], "must be one of: teacher/kl"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(grpo.InputError, match=message):
        load_config("distillation", overrides)


def test_another_tokenizer_is_refused_before_any_weights_are_read(config, tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    make_tokenizer(tokens=[{"x": "y", "y": "x"}.get(token, token) for token in TOKENS]).save_pretrained(other)
    with pytest.raises(grpo.InputError, match=r"teacher.name: .* has another tokenizer .* differ is 'x'"):
        grpo.train(config, [f"teacher.name={other}"])
    assert not (tmp_path / "run").exists()


def test_a_teacher_from_the_students_repository_does_not_take_the_students_revision(config, tiny, monkeypatch):
    hub = {"early": tiny(), None: tiny(**TEACHER)}
    monkeypatch.setattr("grpo.preflight.model_files.snapshot_download", lambda name, revision, **_: hub[revision])
    plan = plan_for(config, ["model.name=org/model", "model.revision=early", "teacher.name=org/model"])
    assert (plan.model.folder, plan.teacher.folder) == (hub["early"], hub[None])


def test_the_check_needs_no_reward_and_counts_the_teachers_memory(config, tiny):
    report = "\n".join(run_check(load_config(config))[0])
    assert "Objective: the sampled KL to the teacher, weight 1" in report
    assert "| <s>user:write as many digits" in report
    assert report.endswith("Nothing stands in the way of training.")
    memory, teacher = estimate(plan_for(config)).learner, AutoModelForCausalLM.from_pretrained(tiny(**TEACHER))
    assert (memory["teacher"], memory["reference"]) == (4 * teacher.num_parameters(), 0)


@pytest.mark.quick
def test_the_display_and_the_warnings_leave_out_what_needs_a_reward(capsys):
    row = {"teacher/kl": 0.25, "grad_norm": 2, "entropy": 1, "length/mean": 6, "truncated/fraction": 1, "time/step": 1}
    (display := Display()).step(1, row)
    display.evaluation(1, row)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("step 1/0  teacher 0.250  grad 2  entropy 1.000  length 6.0")
    assert lines[1] == "eval at step 1:  teacher 0.250  length 6.0"
    assert Health().warnings([row] * 5) == []
    assert "token limit" in Health().warnings([row | {"updates": 0}])[0]  # as with algorithm.overlong.mask_truncated


def naive_kl(student, teacher, rows):
    models, tokenizer = (
        map(AutoModelForCausalLM.from_pretrained, (student, teacher)),
        AutoTokenizer.from_pretrained(student),
    )
    models, found = list(models), []
    for row in rows:
        prompt = tokenizer(row["prompt"])["input_ids"]
        ids = torch.tensor([prompt + row["completion_ids"]])
        p, q = (model(ids).logits[0, len(prompt) - 1 : -1, : len(TOKENS)].log_softmax(-1) for model in models)
        found += (p.exp() * (p - q)).sum(-1).tolist()
    return sum(found) / len(found)


@pytest.mark.slow
def test_a_run_without_rewards_nears_its_teacher_resumes_and_is_reported(config, tiny, tmp_path, warm_processes):
    settings = ["data.chat=false", "eval.every=6", "checkpoint.keep_best=teacher/kl", "checkpoint.keep=1"]
    result = grpo.train(config, [*settings, "train.steps=18"])
    first, last = result.evaluations[0], result.evaluations[-1]
    assert last["teacher/kl"] < 0.8 * first["teacher/kl"]
    samples = read_jsonl(result.output_dir / "samples/eval-000018.jsonl")
    assert last["teacher/kl"] == pytest.approx(naive_kl(result.model_dir, tiny(**TEACHER), samples), rel=1e-3)
    logged = result.metrics[0] | last
    assert [key for key in logged if key.startswith(("reward/", "pass@", "groups/", "unscored/", "kl/"))] == []
    assert unexplained(logged) == []
    best = min(result.evaluations[1:], key=lambda row: row["teacher/kl"])["step"]
    assert {int(path.name[5:]) for path in (result.output_dir / "checkpoints").iterdir()} == {best, 18}

    again = grpo.evaluate(
        result.output_dir / "config.yaml", [f"model.name={result.model_dir}"], out=tmp_path / "o.jsonl"
    )
    assert again["teacher/kl"] == pytest.approx(last["teacher/kl"], rel=1e-4)
    assert {row["pass_rate"] for row in read_jsonl(tmp_path / "o.jsonl")} == {None}
    assert "reward" not in "\n".join(run_report([result.output_dir], tmp_path / "report.html")).replace(
        str(tmp_path), ""
    )

    settings += ["train.steps=18", f"output_dir={tmp_path}/resumed"]
    with pytest.raises(ZeroDivisionError):
        grpo.train(config, settings, callbacks=[lambda row: 1 / (row["step"] - 7)])
    with pytest.raises(grpo.InputError, match=r"teacher\.name: its content has changed"):
        grpo.train(config, [*settings, f"teacher.name={tiny('llama')}"], resume=True)
    moved = shutil.copytree(tiny(**TEACHER), tmp_path / "moved")
    resumed = grpo.train(config, [*settings, f"teacher.name={moved}"], resume=True)
    assert outcome(resumed.output_dir) == outcome(result.output_dir)


@pytest.mark.slow
def test_an_adapter_is_distilled_in_episodes_beside_a_reward_and_evaluated_later(tiny, tmp_path, warm_processes):
    config = game_config(tiny(), tmp_path) | {"teacher": {"name": str(tiny(**TEACHER)), "kl": "exact"}}
    settings = ["lora.rank=4", "algorithm.kl.beta=0.01", "eval.drift=true", "train.steps=6", "train.learning_rate=1e-2"]
    result = grpo.train(config, settings)
    first, last = result.evaluations[0], result.evaluations[-1]
    assert last["teacher/kl"] < 0.8 * first["teacher/kl"]
    assert first["kl/per_token"] < 1e-6 < last["kl/per_token"]
    assert {"reward/mean", "kl/mean", "teacher/kl", "groups/equal_fraction"} <= result.metrics[0].keys()
    again = grpo.evaluate(result.output_dir / "config.yaml", [f"model.name={result.model_dir}"])
    assert again["teacher/kl"] == pytest.approx(last["teacher/kl"], rel=1e-3)
    assert "kl/per_token" not in again


@pytest.mark.slow
def test_plain_tools_need_no_reward_and_one_without_weight_is_only_logged(config, tiny, tmp_path, warm_processes):
    model = player(tiny, tmp_path, "call: one()\n")
    teacher = shutil.copytree(tiny(**TEACHER, max_position_embeddings=2048), tmp_path / "teacher")
    shutil.copy(model / "tokenizer.json", teacher)
    (tmp_path / "tools.py").write_text('def one() -> int:\n    """Gives one."""\n    return 1\n')
    config |= {"environment": {"tools": [f"{tmp_path}/tools.py:one"], "max_turns": 2}}
    settings = [f"model.name={model}", f"teacher.name={teacher}", "train.steps=1", "eval.max_prompts=2"]
    assert grpo.train(config, settings).metrics[0]["grad_norm"] > 0

    config |= {"rewards": [{"function": f"{tmp_path}/rewards.py:digits", "weight": 0}], "environment": None}
    curriculum = ["data.curriculum={retire_above: 0.5, min_samples: 1}", "eval.pass_threshold=0.1"]
    result = grpo.train(config, [*curriculum, "train.prompts_per_step=3", f"output_dir={tmp_path}/logged"])
    assert all(row["grad_norm"] > 0 and "reward/digits" in row and "reward/mean" not in row for row in result.metrics)
    assert result.metrics[-1]["curriculum/retired"] > 0
    assert result.evaluations[0]["pass@1"] > 0
