"""A saved model has all that its source had, and stops where it was trained to."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from grpo.config.sections import ModelSettings
from grpo.preflight.model_files import ModelFiles
from tests.support.learning import make_learner
from tests.support.runs import plan_for, tiny_config
from tests.support.tiny import END, EOS


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def trained_and_saved(source, folder):
    learner = make_learner(source)
    with torch.no_grad():
        learner.model.get_input_embeddings().weight.add_(1)
    learner.save(folder)
    ModelFiles(ModelSettings(name=str(source))).save_beside_weights(folder / "model")
    again = make_learner(source)
    again.load(folder, 1)
    assert torch.equal(again.model.get_output_embeddings().weight, learner.model.get_output_embeddings().weight)
    return folder / "model"


def test_qwen3_5_keeps_its_tower(tiny, tmp_path):
    saved = trained_and_saved(source := tiny("qwen3_5"), tmp_path)
    before, after = tensors(source), tensors(saved)
    assert after.keys() == before.keys()
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "model.language_model.embed_tokens.weight"
    ]
    _, report = AutoModelForImageTextToText.from_pretrained(saved, output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []


def test_tensors_that_transformers_passes_over_are_kept_but_no_stale_copy_of_a_tied_one(tiny, tmp_path):
    source = shutil.copytree(tiny(tie_word_embeddings=True), tmp_path / "source")
    before = tensors(source) | {"mtp.fc.weight": torch.ones(2, 3, dtype=torch.bfloat16)}
    head = {"lm_head.weight": before["model.embed_tokens.weight"].clone()}
    save_file(before | head, source / "model.safetensors", metadata={"format": "pt"})
    after = tensors(trained_and_saved(source, tmp_path / "saved"))
    assert after.keys() == before.keys()
    assert torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        (["teacher.name={}"], [EOS, END]),
        (["model.reference={}"], [EOS, END]),
        (["teacher.name={}", "teacher.weight=0"], [EOS]),
    ],
)
def test_a_student_stops_where_its_teacher_does(tiny, tmp_path, overrides, stops, notes):
    student = shutil.copytree(tiny(), tmp_path / "student")
    (student / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS]}))
    plan = plan_for(tiny_config(student, tmp_path), [each.format(tiny()) for each in overrides])
    assert list(plan.sampling.stop_token_ids) == list(plan.eval_sampling.stop_token_ids) == stops
    assert any("'<end>', which is added" in note for note in notes) == (END in stops)
    plan.model.save_beside_weights(saved := shutil.copytree(student, tmp_path / "saved"), plan.sampling.stop_token_ids)
    assert json.loads((saved / "generation_config.json").read_text())["eos_token_id"] == stops
