"""The commands of the worked plug-in in docs/algorithms.md print what the page quotes."""

import re
import shlex
import shutil

import pytest
import torch

from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.objective.advantages import advantages
from tests.support.runs import ROOT

FOLDER = ROOT / "examples" / "extending"
PAGE = (ROOT / "docs" / "algorithms.md").read_text().split("### From an idea to an ablation\n")[1]
SMALL = ["train.steps=1", "train.prompts_per_step=2", "rollout.engine=transformers", "eval.max_prompts=2"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


CHECK, FIRST_LAB, SECOND_LAB, ABLATE = (shlex.split(block)[1:] for block in blocks("sh"))


@pytest.fixture
def run(cli, tmp_path):
    shutil.copytree(FOLDER, tmp_path / "examples" / "extending")
    threads = torch.get_num_threads()  # which the lab sets
    yield lambda *arguments: cli(*arguments, cwd=tmp_path).stdout
    torch.set_num_threads(threads)


def test_the_page_quotes_its_files_as_they_are():
    files = [path.read_text() for path in FOLDER.iterdir() if path.is_file()]
    assert [block for block in blocks("python") + blocks("yaml") if not any(block in file for file in files)] == []


def test_each_arm_loads_and_gives_the_advantages_of_a_hand_calculation():
    rewards, mask = torch.tensor([[0.0, 1, 2, 9]]), torch.ones(1, 4, 1, dtype=torch.bool)
    runs = plan_runs(load_spec(str(FOLDER / "ablation.yaml"), ["seeds=[0]"]))
    found = [advantages(each.config.algorithm, rewards, 0 * rewards[..., None], mask).flatten() for each in runs]
    expected = [[-4, -8 / 3, -4 / 3, 8], [-1, 0, 1, 8], [-2, -1, 1, 8]]  # torch takes the lower of two middle values
    torch.testing.assert_close(torch.stack(found), torch.tensor(expected))


@pytest.mark.slow
def test_the_check_accepts_it(run, tiny):
    printed = run(*CHECK, f"model.name={tiny()}").splitlines()
    assert [line for line in blocks("text")[0].splitlines() if line not in printed] == []


@pytest.mark.slow
def test_the_lab_finds_the_bias_and_its_cure(run):
    for command, quoted in zip((FIRST_LAB, SECOND_LAB), blocks("text")[1:], strict=True):
        assert quoted in run(*command)


@pytest.mark.slow
def test_the_ablation_runs(run, tiny, warm_processes):
    assert "minus rloo" in run(*ABLATE, f"model.name={tiny()}", *SMALL, "seeds=[0]", "parallel=1")
