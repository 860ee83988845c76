"""The scripts in examples/ and the commands of docs/tutorial.md, run for real on a tiny model."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from grpo.cli import app
from tests.support.runs import ROOT, read_jsonl

EXAMPLES = ROOT / "examples"
# tests/config/test_other_trainers.py checks the rest of the page.
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text().partition("## Coming from TRL or verl\n")[0]
SMALL = [
    "train.steps=1",
    "train.prompts_per_step=2",
    "rollout.engine=transformers",
    "rollout.max_new_tokens=4",
    "eval.max_prompts=2",
]


def code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def tutorial_commands(*names):
    """The arguments of the page's commands with these names. The quickstart has tests of its own."""
    commands = [shlex.split(line)[1:] for block in code_blocks("sh") for line in block.splitlines()]
    return [command for command in commands if command[0] in names and "quickstart" not in command]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(tiny):
    def run(arguments):
        if arguments[1].startswith("examples/"):
            arguments = [*arguments, f"model.name={tiny()}", *SMALL]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), *SMALL])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def exported_dtypes(folder):
    return {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}


def test_the_tutorial_quotes_its_files_as_they_are():
    files = [path.read_text() for path in (EXAMPLES / "tutorial").iterdir() if path.is_file()]
    quoted = code_blocks("json") + code_blocks("python") + code_blocks("yaml")
    assert len(quoted) == 7
    assert [block for block in quoted if not any(block in file for file in files)] == []


def test_the_tutorials_check_accepts_the_sound_reward_and_warns_of_the_flawed_one(run_command):
    for command, verdict in zip(tutorial_commands("check"), code_blocks("text"), strict=True):
        assert verdict in run_command(command)


def test_the_tutorial_trains_evaluates_and_exports(run_command, tmp_path, warm_processes):
    for command in tutorial_commands("train", "eval", "export", "compare"):
        printed = run_command(command)
    assert "B minus A, on 2 prompts" in printed
    assert [len(row["samples"]) for row in read_jsonl(tmp_path / "largest-results.jsonl")] == [8, 8]
    assert exported_dtypes(tmp_path / "largest-model") == {torch.bfloat16}


def test_the_tutorials_ablation_writes_its_report(run_command, tmp_path, warm_processes):
    dry_run, ablate = tutorial_commands("ablate")
    assert run_command(dry_run).count("steps to do") == 9
    assert "minus with-kl" in run_command([*ablate, "seeds=[0]", "parallel=1"])
    assert (tmp_path / "runs" / "largest-ablation" / "report.html").exists()


def test_the_scripts_train_evaluate_and_export(run_script, tiny, tmp_path, warm_processes):
    printed = run_script("train_from_python.py", tiny(), "output_dir=run")
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert f"step 1: mean reward {step['reward/last_number']:.2f}" in printed
    assert f"The model is in {tmp_path / 'run' / 'model'}" in printed

    assert "on 2 held-out prompts" in run_script("evaluate_and_export.py", "run/model", "exported")
    assert exported_dtypes(tmp_path / "exported") == {torch.bfloat16}


def test_the_slurm_script_has_valid_syntax():
    subprocess.run(["bash", "-n", EXAMPLES / "slurm.sh"], check=True)
