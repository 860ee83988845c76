"""An export in bfloat16 keeps what was learned, though each weight has moved by far less than bfloat16's spacing."""

import json

import pytest
import torch
from safetensors.torch import load_file

from grpo.commands.export import run_export
from grpo.errors import InputError
from grpo.runs.checkpoints import Checkpoints, RunState
from tests.support.learning import learn, make_learner, random_groups
from tests.support.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.quick


def weights(folder):
    return torch.cat(
        [tensor.double().flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())]
    )


def trained_run(folder, **options):
    make_model("llama", hidden_size=256, intermediate_size=512).bfloat16().save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    learner = make_learner(folder / "base", train={"learning_rate": 1e-5}, **options)
    learn(learner, random_groups(0), 1)
    Checkpoints(folder / "run" / "checkpoints").save(RunState(1, [0], 1), learner.save)
    return folder / "run"


@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_the_whole_update_arrives(tmp_path, lora):
    run = trained_run(tmp_path, lora=lora)
    for dtype in ("float32", "bfloat16"):
        run_export(run, tmp_path / dtype, dtype, base=lora and str(tmp_path / "base"))
    base, exact, half = (weights(tmp_path / name) for name in ("base", "float32", "bfloat16"))

    def share_of_update(rounded):
        return float((rounded - base) @ (exact - base) / (exact - base).square().sum())

    assert share_of_update(exact.bfloat16().double()) < 0.2
    assert share_of_update(half) == pytest.approx(1, abs=0.05)
    assert json.loads((tmp_path / "bfloat16" / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_run_in_bfloat16_is_exported_as_it_sampled(tmp_path):
    run = trained_run(tmp_path, dtype="bfloat16")
    (run / "run.json").write_text(json.dumps({"format_version": 1, "dtype": "bfloat16"}))
    run_export(run, tmp_path / "half", "bfloat16")
    exact = weights(run / "checkpoints" / "step-000001" / "model")
    assert torch.equal(weights(tmp_path / "half"), exact.bfloat16().double())


def test_an_adapter_that_names_no_base_asks_for_one(tmp_path):
    with pytest.raises(InputError, match=r"does not name its base model.*give it with --base"):
        run_export(trained_run(tmp_path, lora={"rank": 2}), tmp_path / "merged", "float32")
