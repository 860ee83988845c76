"""What a resume keeps, and how it goes on with a run that was begun under earlier defaults."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import grpo
from grpo.config.loading import load_config
from grpo.preflight.checks import fingerprints
from grpo.preflight.mended import mended_faults
from grpo.runs.folder import RunFolder
from grpo.runs.resume import mended_rewards
from tests.support.runs import plan_for, read_jsonl, tiny_config, write_jsonl
from tests.support.tiny import CHAT_TEMPLATE

pytestmark = pytest.mark.usefixtures("warm_processes")
# It writes a first prompt as the model's own template does, and an episode's later turns differently.
OTHER_TEMPLATE = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{% if m.role == 'tool' %}!{% endif %}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "moved"))
    return Path("run").absolute()


def edit_config(change):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    change(config)
    Path("run/config.yaml").write_text(yaml.safe_dump(config))


def resume(*overrides, without=()):
    """From a config like the user's own, which does not spell out the keys in `without`."""
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    for section, key in (each.split(".") for each in without):
        del config[section][key]
    Path("run/own.yaml").write_text(yaml.safe_dump(config))
    grpo.train("run/own.yaml", ["output_dir=run", *overrides], resume=True)
    return json.loads(Path("run/run.json").read_text())["resumes"][-1]


def kept():
    return [int(path.name[5:]) for path in sorted(Path("run/checkpoints").glob("step-*"))]


def test_a_resume_removes_only_its_own_files_and_only_when_it_is_told_to(run):
    resume("train.steps=4", "checkpoint.every=1", "checkpoint.keep=10", "checkpoint.keep_best=null")
    mine = {"model/README.md": "a", "model/adapter_model.safetensors": "b", "checkpoints/step-000003/notes.txt": "c"}
    for name, text in (mine | {"model/generation_config.json": "{}"}).items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(text)
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"checkpoint": {"every": 9}}
    (run / "own.yaml").write_text(yaml.safe_dump(config))
    (run / "run.json").write_text(
        json.dumps(json.loads((run / "run.json").read_text()) | {"checkpoint_overrides": ["every"]})
    )
    grpo.train("run/own.yaml", ["output_dir=run", "train.steps=5"], resume=True)
    assert kept() == [2, 3, 4, 5]
    assert yaml.safe_load((run / "config.yaml").read_text())["checkpoint"]["every"] == 1  # as it was overridden
    assert {name: (run / name).read_text() for name in mine} == mine
    assert (run / "model/generation_config.json.before").read_text() == "{}"
    for file in (run / "checkpoints/step-000005/model").iterdir():
        assert (run / "model" / file.name).read_bytes() == file.read_bytes()
    resume("train.steps=6", "checkpoint.keep=1")
    assert kept() == [6]
    assert [path.name for path in (run / "checkpoints/left-from-step-000003").iterdir()] == ["notes.txt"]


def test_another_chat_template_is_refused_though_the_prompts_read_the_same(run):
    for steps in (3, 4):  # first as the earlier release left the run, and then as this one does
        with pytest.raises(grpo.InputError, match=r"experiment:\n  data.chat_template: its content has changed\nPut"):
            resume(f"train.steps={steps}", f"data.chat_template={OTHER_TEMPLATE}")
        assert not resume(f"train.steps={steps}", f"data.chat_template={CHAT_TEMPLATE}")["altered"]


def test_it_keeps_the_defaults_that_it_was_begun_with(run):
    def as_it_was_saved(config):
        config["algorithm"] |= {"name": "gspo", "surrogate": "sequence-ratio"}
        config["algorithm"]["kl"] |= {"term": "k1-in-reward", "enters": None}

    edit_config(as_it_was_saved)
    assert not resume("train.steps=3", without=["train.minibatches"])["altered"]
    assert read_jsonl(run / "metrics.jsonl")[-1]["updates"] == 1
    assert yaml.safe_load((run / "config.yaml").read_text())["algorithm"]["kl"]["enters"] == "before-baseline"


def test_a_run_from_before_thinning_goes_on_without_it(run):
    assert "thinning" not in (run / "config.yaml").read_text()
    with pytest.raises(grpo.InputError, match=r"algorithm\.thinning: False in the run, True now"):
        resume("train.steps=3", "algorithm.thinning=true")
    assert not resume("train.steps=3")["altered"]
    assert "kl/mean" in (last := read_jsonl(run / "metrics.jsonl")[-1])
    assert "groups/thinned" not in last
    assert yaml.safe_load((run / "config.yaml").read_text())["algorithm"]["thinning"] is False


def test_a_new_run_saves_which_order_it_has(run):
    with RunFolder(load_config("quickstart", ["algorithm.kl.term=k1-in-reward"]), False) as folder:
        assert folder.settings["algorithm"]["kl"]["enters"] == "after-scaling"


def test_where_a_mended_fault_changes_it_the_resume_says_so_once(run, notes):
    edit_config(lambda config: config["data"].update(eval="../overlapping.jsonl"))
    write_jsonl(Path("overlapping.jsonl"), read_jsonl(Path("train.jsonl"))[:1])
    facts = json.loads((run / "run.json").read_text())
    facts["fingerprints"]["data.eval"] = fingerprints(plan_for("run/config.yaml"))["data.eval"]
    (run / "run.json").write_text(json.dumps(facts))
    write_jsonl(Path("other.jsonl"), read_jsonl(Path("train.jsonl"))[:-1])
    with pytest.raises(grpo.InputError, match=r"data\.train: its content has changed"):
        resume("train.steps=3", "data.train=other.jsonl")
    entry, said = resume("train.steps=3"), "data.train: rows that are evaluated on are now taken out of training"
    assert entry["altered"]
    assert said in entry["changes"]
    assert any(note.startswith(said) for note in notes)
    assert kept() == [2, 3]  # the best of each part, as their figures cannot be compared
    assert not resume("train.steps=4")["altered"]


def test_the_changes_to_rewards_are_known_from_the_config(tiny, tmp_path):
    config = tiny_config(tiny(), tmp_path) | {"data": {"train": "arithmetic", "eval": "arithmetic"}}
    plan = plan_for(config | {"rewards": ["repetition", "math", {"name": "exact_match", "require_finished": True}]})
    assert [*mended_faults(plan, "some data"), *mended_rewards(plan.config)] == ["eval.pass_reward", "rewards.1"]
