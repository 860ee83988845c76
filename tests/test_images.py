"""Whole runs on images, with tiny random models in real vLLM."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import grpo
from tests.support.runs import command, needs_vllm, read_jsonl, write_jsonl
from tests.support.seeing import FAMILIES, PLACEHOLDER, noise, plain_inputs, plain_logprobs
from tests.support.survival import PAUSING_IN_SAVES, Run, outcome

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]

QUESTION = "write as many digits as you see, and nothing else."
SIZES = [(56, 56)] * 4 + [(112, 84), (84, 112)]
CODE = """
from PIL import Image


def digits(completion, images):
    red = images[-1].getpixel((0, 0))[0] if images else -1
    return {"score": sum(c.isdigit() for c in completion) / 6, "shown": len(images), "red": red}


class Flip:
    def reset(self, images):
        self.image = images[0] if images else Image.new("L", (56, 56), 7)
        return [self.image, "turn it."] if len(images) < 2 else None

    def step(self, text):
        self.image = self.image.rotate(90, expand=True)
        return [{"type": "text", "text": "turned:" * 20}, {"type": "image", "image": self.image}], 0, False
"""


def shown(row):
    """Row 6 has two images, and row 7 none."""
    return [row] if row < 6 else [0, 4] if row == 6 else []


def image_config(model, folder):
    (folder / "own.py").write_text(CODE)
    for number, size in enumerate(SIZES):
        noise(number, size).save(folder / f"{number}.png")
    rows = [{"prompt": QUESTION, "images": [f"{number}.png" for number in shown(row)]} for row in range(8)]
    return {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {
            "train": str(write_jsonl(folder / "train.jsonl", rows)),
            "eval": str(write_jsonl(folder / "eval.jsonl", [row | {"prompt": "digits?"} for row in rows[:3]])),
            "shuffle": False,
        },
        "rewards": [{"function": f"{folder}/own.py:digits"}],
        "rollout": {"group_size": 4, "max_new_tokens": 6},
        "train": {"steps": 2, "prompts_per_step": 8, "learning_rate": 3e-3},
        "output_dir": str(folder / "run"),
    }


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def changed(before, after):
    before, after = weights(before), weights(after)
    return [name for name in before if not torch.equal(before[name], after[name])]


def assert_agrees(run):
    assert all(row["sync/logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in run.metrics)


CASES = [("idefics3", "none"), ("qwen2_5_vl", "projector"), ("qwen3_vl", "all"), ("gemma3", "all")]
OTHERS = [(f, t) for f in FAMILIES for t in ("none", "projector", "all") if (f, t) not in CASES]


@pytest.mark.parametrize(("family", "trained"), CASES + [pytest.param(*c, marks=pytest.mark.slow) for c in OTHERS])
def test_vllm_and_the_learner_agree_before_and_after_a_sync(seeing, tmp_path, family, trained):
    model = seeing(family, window=16) if (family, trained) == ("gemma3", "all") else seeing(family)
    run = grpo.train(image_config(model, tmp_path), [f"model.train_vision={trained}"])
    assert_agrees(run)
    moved = [n for n in changed(model, run.model_dir) if any(p in n for p in ("vis", "connector", "projector"))]
    assert (bool(moved), any("patch_embed" in name for name in moved)) == (trained != "none", trained == "all")
    samples = read_jsonl(run.output_dir / "samples" / "step-000001.jsonl")
    assert [each["rewards"]["digits/shown"] for each in samples[::4]] == [len(shown(row)) for row in range(8)]
    assert samples[4]["rewards"]["digits/red"] == noise(1).getpixel((0, 0))[0]
    assert (run.output_dir / "samples" / samples[0]["pictures"][0]).is_file()
    assert not any(PLACEHOLDER in each["completion_ids"] for each in samples)
    saved = AutoModelForImageTextToText.from_pretrained(run.model_dir)
    assert plain_logprobs(saved, plain_inputs(run.model_dir, QUESTION, [noise(0)]), [5]).isfinite().all()


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", *(pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES if f != "qwen2_5_vl")]
)
def test_the_transformers_engine(seeing, tmp_path, family):
    overrides = ["rollout.engine=transformers", "model.train_vision=projector", "rollout.top_k=70"]
    assert_agrees(grpo.train(image_config(seeing(family), tmp_path), overrides))


@pytest.mark.parametrize(("family", "trained"), [("qwen3_vl", "projector"), ("idefics3", "none")])
def test_an_adapter_is_trained_exported_and_evaluated(seeing, tmp_path, cli, family, trained):
    config = image_config(seeing(family), tmp_path)
    run = grpo.train(config, ["lora.rank=4", f"model.train_vision={trained}", "eval.temperature=0"])
    assert_agrees(run)
    assert any("merger" in name for name in weights(run.model_dir)) == (trained == "projector")
    cli("export", run.output_dir, "merged", cwd=tmp_path)
    settings = [f"model.name={tmp_path}/merged", "lora.rank=null", "lora.modules_to_save=null"]
    cli("eval", run.output_dir / "config.yaml", *settings, "--out", "rates.jsonl", cwd=tmp_path)
    rows, last = read_jsonl(tmp_path / "rates.jsonl"), read_jsonl(run.output_dir / "samples" / "eval-000002.jsonl")
    assert [row["samples"][0]["completion"] for row in rows] == [each["completion"] for each in last]
    assert rows[1]["images"] == [str(tmp_path / "1.png")]


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES if f != "qwen3_vl")]
)
def test_an_environment_returns_images(seeing, tmp_path, family):
    config = image_config(seeing(family), tmp_path)
    config["environment"] = {"factory": f"{tmp_path}/own.py:Flip", "max_turns": 3, "max_observation_tokens": 64}
    run = grpo.train(config, ["train.steps=1", "rollout.group_size=2", "data.eval=null"])
    assert_agrees(run)
    first = read_jsonl(run.output_dir / "samples" / "step-000001.jsonl")[0]
    assert (first["turns"], first["rewards"]["digits/shown"], len(first["pictures"])) == (3, 4, 4)
    assert first["rewards"]["digits/red"] == noise(0).rotate(270).getpixel((0, 0))[0]


def test_a_warm_up_on_images_and_the_control_in_a_report(seeing, tmp_path, cli):
    config = image_config(seeing("idefics3"), tmp_path)
    worked = [{"prompt": "count.", "image": f"{number}.png", "completion": f"{number}"} for number in range(4)]
    config["supervised"] = {"data": str(write_jsonl(tmp_path / "worked.jsonl", worked)), "steps": 1, "batch_size": 4}
    config["model"]["processor_kwargs"] = {"do_image_splitting": False}
    (tmp_path / "base.yaml").write_text(json.dumps({k: v for k, v in config.items() if k != "output_dir"}))
    spec = {
        "base": "base.yaml",
        "arms": {"real": {}},
        "controls": ["shuffled-images"],
        "seeds": [0],
        "output_dir": "out",
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    cli("ablate", "spec.yaml", cwd=tmp_path)
    real, control = (tmp_path / "out" / "runs" / arm / "seed-0" for arm in ("real", "shuffled-images"))
    for name, are_same in (("step-000001.jsonl", False), ("eval-000002.jsonl", True)):
        pairs = zip(*(read_jsonl(run / "samples" / name) for run in (real, control)), strict=True)
        assert {ours["pictures"] == theirs["pictures"] for ours, theirs in pairs if "pictures" in ours} == {are_same}
    ours, theirs = (read_jsonl(run / "samples" / "step-000001.jsonl") for run in (real, control))
    assert [each["rewards"]["digits/red"] for each in ours] == [each["rewards"]["digits/red"] for each in theirs]
    assert plain_inputs(real / "model", "", [noise(0)])["pixel_values"].shape[1] == 1  # one tile, as in training
    page = (tmp_path / "out" / "report.html").read_text()
    assert ('src="data:image/jpeg;base64,/9j/' in page, "[image 1]digits?" in page) == (True, True)
    assert "shown images, with its tower and projector frozen, and its processor set to do_image_splitting" in page
    controls = json.loads((tmp_path / "out" / "summary.json").read_text())["controls"]
    assert {each["control"] for each in controls} == {"shuffled-images"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "trained", "rank"), [("idefics3", "none", None), ("qwen3_vl", "all", None), ("qwen2_5_vl", "all", 4)]
)
def test_a_killed_run_resumes_to_the_bit(seeing, tmp_path, family, trained, rank):
    """The resumed engine has none of the features in its cache that the steady one has."""
    config, path = image_config(seeing(family), tmp_path), tmp_path / "config.yaml"
    config["train"] |= {"steps": 7, "prompts_per_step": 5}
    del config["output_dir"]
    path.write_text(json.dumps(config | {"checkpoint": {"every": 2}, "eval": {"drift": True}, "lora": {"rank": rank}}))
    with Run(path, tmp_path / "killed", setting := f"model.train_vision={trained}", program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-6")
        run.process.kill()
    grpo.train(path, [setting, f"output_dir={run.path}"], resume=True)
    assert outcome(run.path) == outcome(grpo.train(path, [setting, f"output_dir={tmp_path}/steady"]).output_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["model.dtype=bfloat16"],
        ["model.dtype=bfloat16", "learner.workers=2", "model.train_vision=all"],
        ["rollout.in_flight=true", "max_staleness=1", "model.train_vision=projector"],
        ["algorithm.kl.term=exact", "rollout.top_p=0.9"],
    ],
    ids=lambda overrides: overrides[-1],
)
def test_other_settings(seeing, tmp_path, overrides):
    run = grpo.train(image_config(seeing("qwen3_vl"), tmp_path), overrides)
    assert all(row["sync/logprob_gap"] < (0.1 if "bfloat16" in overrides[0] else 1e-4) for row in run.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_tensor_parallelism(seeing, tmp_path, family):
    """As a command, since such an engine's process cannot be used again."""
    (tmp_path / "config.yaml").write_text(json.dumps(image_config(seeing(family), tmp_path)))
    done = command("train", "config.yaml", "rollout.tensor_parallel=2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(row["sync/logprob_gap"] < 1e-4 for row in read_jsonl(tmp_path / "run" / "metrics.jsonl"))


@pytest.mark.slow
def test_the_audit_measures_a_run_with_images(seeing, tmp_path, cli):
    run = grpo.train(image_config(seeing("qwen3_vl"), tmp_path), ["model.train_vision=all", "train.steps=6"])
    rows = json.loads(cli("kl-audit", run.output_dir, "--batches", 12, "--json", cwd=tmp_path).stdout)
    idle = next(row for row in rows if row["term"] == "k1-as-loss")
    assert 0.5 < idle["bias_low"] < 1 < idle["bias_high"]


def test_a_teacher_reads_the_images_with_its_own_tower(seeing, tmp_path):
    """It differs from the student only there."""
    teacher = shutil.copytree(seeing("idefics3"), tmp_path / "teacher")
    tensors = weights(teacher)
    save_file(
        {n: -t if "connector" in n else t for n, t in tensors.items()}, teacher / "model.safetensors", {"format": "pt"}
    )
    run = grpo.train(image_config(seeing("idefics3"), tmp_path), [f"teacher.name={teacher}", "train.steps=1"])
    assert run.metrics[0]["teacher/kl"] > 0.01
