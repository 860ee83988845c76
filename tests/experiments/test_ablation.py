"""An ablation in real Ray and vLLM. test_ablation_survival.py has it in fresh processes, killed, and side by side."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.cluster.placement import Machine
from grpo.experiments.ablation import scheduler
from grpo.experiments.ablation.command import run_ablation
from grpo.rollout.evaluation import diversity
from tests.support import naive
from tests.support.ablations import BROKEN, noting_evaluations, summary_without_times, write_spec
from tests.support.runs import needs_vllm, read_jsonl, unexplained, write_jsonl
from tests.support.survival import outcome

pytestmark = needs_vllm
ARMS = {"k3": {}, "none": {"algorithm.kl.term": "none", "algorithm.kl.measure": "auto"}, "=1+1": {}}


def ablate(folder, *overrides, resume=True, dry=False):
    with contextlib.chdir(folder):
        return run_ablation("spec.yaml", overrides, resume, False, dry)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory, warm_processes):
    folder = tmp_path_factory.mktemp("ablation")
    write_spec(tiny(), folder, ARMS, output_dir="out", seeds=[0], parallel=1)
    with noting_evaluations() as steps:
        assert ablate(folder, resume=False)[1]
    (folder / "evaluated").write_text(" ".join(map(str, steps)))
    return folder


def run_of(folder, arm, seed=0):
    runs = json.loads((folder / "out" / "ablation.json").read_text())["runs"]
    return folder / "out" / next(run["path"] for run in runs if (run["arm"], run["seed"]) == (arm, seed))


def test_a_run_on_warm_engines_is_the_run_that_train_makes(folder, tmp_path):
    run = run_of(folder, "none")
    assert "comes warm from an earlier run" in (run / "logs" / "rollout-0.log").read_text()
    assert outcome(grpo.train(run / "config.yaml", [f"output_dir={tmp_path}"]).output_dir) == outcome(run)


def test_two_arms_with_the_same_settings_differ_by_exactly_zero(folder):
    assert outcome(run_of(folder, "=1+1")) == outcome(run_of(folder, "k3"))
    _, none, twin = summary_without_times(folder / "out")["arms"]
    metrics = {"reward/mean", "pass@1", "pass@4", "kl/per_token", "kl/per_sequence", "entropy", "diversity"}
    assert {key: gap["mean"] for key, gap in twin["differences"].items()} == dict.fromkeys(
        {*metrics, "length/mean", "truncated/fraction"}, 0
    )
    assert none["differences"]["kl/per_token"]["mean"] != 0


def test_the_starting_model_is_evaluated_once(folder):
    """The first test shows that a run with the copy is the run that evaluates for itself."""
    assert [(folder / "evaluated").read_text().split().count(step) for step in ("0", "4")] == [1, len(ARMS)]


def test_the_arms_start_alike_and_see_the_same_prompts(folder):
    ours, theirs = (run_of(folder, arm) / "samples" for arm in ("k3", "none"))
    for name in ("eval-000000.jsonl", "step-000001.jsonl"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    rows = [[row["row"] for row in read_jsonl(samples / "step-000004.jsonl")] for samples in (ours, theirs)]
    assert rows[0] == rows[1]


@pytest.mark.parametrize("arm", ["k3", "none"], ids=["its reference has moved", "it has no reference"])
@torch.no_grad()
def test_the_held_out_kl_is_to_the_original_reference(folder, tiny, arm):
    run, tokenizer = run_of(folder, arm), AutoTokenizer.from_pretrained(tiny())
    models, kl, entropy = [AutoModelForCausalLM.from_pretrained(path) for path in (run / "model", tiny())], [], []
    for row in read_jsonl(run / "samples" / "eval-000004.jsonl"):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tables = (naive.distributions(model, prompt + row["completion_ids"])[len(prompt) - 1 : -1] for model in models)
        ours, theirs = (Categorical(logits=table) for table in tables)
        kl.append(kl_divergence(ours, theirs))
        entropy.append(ours.entropy())
    first, *_, last = read_jsonl(run / "eval.jsonl")
    expected = [float(x) for x in (torch.cat(kl).mean(), torch.cat(kl).sum() / len(kl), torch.cat(entropy).mean())]
    assert [last["kl/per_token"], last["kl/per_sequence"], last["entropy"]] == pytest.approx(expected, rel=1e-3)
    assert abs(first["kl/per_sequence"]) < 1e-6 < 1e-3 < last["kl/per_sequence"]
    assert unexplained(last) == []


def test_a_note_that_every_arm_gives_is_shown_once(folder, notes):
    long = write_jsonl(folder / "long.jsonl", [{"prompt": "1" * length} for length in (1, 2, 3, 200)])
    ablate(folder, "output_dir=unused", f"data.train={long}", "data.max_prompt_tokens=150", dry=True)
    assert sum(note.startswith("Dropped 1 of 4 rows") for note in notes) == 1


def test_diversity_by_hand():
    assert diversity([[1, 2], [1, 2]]) == 0
    assert diversity([[1], [2]]) == 1
    assert diversity([[1, 2, 3], [1, 2, 4], [1, 2, 3]]) == pytest.approx((0.5 + 0 + 0.5) / 3)


def test_only_what_is_new_is_run_and_a_failure_stops_nothing(folder):
    out, before = shutil.copytree(folder / "out", folder / "more"), summary_without_times(folder / "out")
    facts = {path: path.read_bytes() for path in out.glob("runs/*/*/run.json")}
    more = ["output_dir=more", f"arms.broken={json.dumps(BROKEN)}", "arms.new.train.epochs=1", "keep_checkpoints=false"]
    listed, _ = ablate(folder, *more, dry=True)
    assert [line.endswith("finished") for line in listed[1:]] == [True, True, True, False, False]
    with noting_evaluations() as steps:
        lines, succeeded = ablate(folder, *more)
    assert steps.count(0) == 1  # the broken arm has other rewards, and the new one copies what is on disk
    after = summary_without_times(out)
    assert not succeeded
    assert [run["status"] for run in after["runs"]] == ["finished"] * 3 + ["failed", "finished"]
    assert "ZeroDivisionError" in after["runs"][3]["error"]
    assert (after["arms"][:3], after["arms"][3]["metrics"]) == (before["arms"], {})
    assert any(line.startswith("broken") and "0 of 1, 1 failed" in line for line in lines)
    assert {path: path.read_bytes() for path in facts} == facts
    assert list((out / "runs" / "new" / "seed-0" / "checkpoints").iterdir()) == []


@pytest.mark.parametrize(
    ("overrides", "resume", "message"),
    [
        ([], False, "never overwritten"),
        (["output_dir=."], True, "holds no ablation"),
        (["train.learning_rate=0.1"], True, r"(?s)k3, seed 0.*train.learning_rate: 0.0003 in the run"),
        (["data.train=fewer.jsonl"], True, r"data.train: its content has changed"),
        (["output_dir=new", "arms.none.data.train=gone.jsonl"], False, r"(?s)none, seed 0.*gone.jsonl"),
    ],
)
def test_every_run_is_checked_before_the_first_starts(folder, overrides, resume, message):
    write_jsonl(folder / "fewer.jsonl", read_jsonl(folder / "train.jsonl")[1:])
    before = sorted(folder.glob("[no]*/**/*"))
    with pytest.raises(grpo.InputError, match=message):
        ablate(folder, *overrides, resume=resume)
    assert sorted(folder.glob("[no]*/**/*")) == before


@pytest.mark.parametrize(
    ("cores", "gpus", "memory", "wanted", "expected"),
    [
        (16, 0, 1, None, 1),
        (4, 0, 1, None, 4),
        (4, 0, 30, None, 2),
        (1, 0, 1, None, 9),
        (16, 0, 1, 3, 3),
        (16, 2, 1, None, 3),
    ],
)
def test_runs_go_side_by_side_where_there_is_room(monkeypatch, cores, gpus, memory, wanted, expected):
    monkeypatch.setattr(scheduler.psutil, "virtual_memory", lambda: SimpleNamespace(available=64))
    needs = [scheduler.Requirements((), cores, gpus, memory, 0, {}, None, [Machine("here", 16, 128, gpus=7)])] * 9
    assert scheduler.count_parallel_runs(needs, wanted) == expected
    if gpus:  # Ray would wait for ever
        with pytest.raises(grpo.InputError, match="room for 3"):
            scheduler.count_parallel_runs(needs, 4)
