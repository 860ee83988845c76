"""The `environment` section: its paths, its overrides, its place among the rewards, and a run's folder."""

import json
import re
from pathlib import Path

import pytest
import yaml

from grpo.config.loading import load_config
from grpo.errors import InputError
from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.runs.folder import RunFolder, as_config
from grpo.runs.resume import changed_settings, how_to_resume

pytestmark = pytest.mark.quick
BASE = {"model": {"name": "org/model"}, "data": {"train": "a.jsonl", "eval": "b.jsonl"}}
GAME = {"factory": "game.py:Game"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_paths_are_relative_to_the_file_and_in_an_override_to_the_current_folder(tmp_path):
    (folder := tmp_path / "configs").mkdir()
    (folder / "near.py").touch()
    tools = ["calculator", "tools.py:add", "near:f", "installed.module:f", "verl.yaml"]
    sources = [{"path": "a.jsonl", "environment": GAME | {"tools": "own.py:f"}}, "b.jsonl"]
    (folder / "c.yaml").write_text(yaml.safe_dump(BASE | {"data": {"train": sources}, "environment": {"tools": tools}}))
    config = load_config("configs/c.yaml", ["environment.tools.5=more.py:g", "environment.factory=mine.py:Game"])
    assert config.environment.tools == [
        *("calculator", f"{folder}/tools.py:add", f"{folder}/near.py:f", "installed.module:f"),
        *(f"{folder}/verl.yaml", f"{tmp_path}/more.py:g"),
    ]
    assert config.environment.factory == f"{tmp_path}/mine.py:Game"
    own = config.data.train[0].environment
    assert (own.factory, own.tools) == (f"{folder}/game.py:Game", [f"{folder}/own.py:f"])


def test_overrides_add_change_and_remove_an_environment(tmp_path):
    plain = BASE | {"rewards": ["math"]}
    assert load_config(plain, ["environment.tools=calculator"]).environment.tools == ["calculator"]
    added = load_config(plain, ["environment.tools=[calculator,t.py:f]", "environment.settings.x=1"]).environment
    assert (added.tools, added.settings) == (["calculator", f"{tmp_path}/t.py:f"], {"x": 1})
    played = plain | {"environment": GAME}
    assert load_config(played, ["environment=null"]).environments == {}
    nested = load_config(played, {"environment": {"max_turns": 3}}).environment
    assert (nested.max_turns, nested.factory) == (3, f"{tmp_path}/game.py:Game")


def test_only_the_distinct_environments_in_use_are_started():
    own = {"path": "a.jsonl", "environment": GAME}
    config = BASE | {"environment": {"tools": ["calculator"]}, "data": {"train": [own, own]}}
    assert list(load_config(config).environments) == ["data.train.0.environment"]
    assert list(load_config(config, ["data.eval=b.jsonl"]).environments) == ["environment", "data.train.0.environment"]


def test_the_label_is_the_environments_only_in_a_run_that_has_one():
    names = ["eval.pass_reward=environment", "checkpoint.keep_best=reward/environment"]
    load_config(BASE | {"environment": GAME}, [*names, "data.train.0.rewards=[environment]"])
    load_config(BASE | {"rewards": [{"name": "math", "label": "environment"}]}, names)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment=null"], "rewards: required"),
        (["environment.weight=0"], "every weight is 0"),
        (["rewards=[{name: math, label: environment}]"], "reward/environment is taken"),
        (["environment=null", "rewards=[math]", "eval.pass_reward=environment"], "one of the rewards: math"),
        (["environment=null", "data.train.0.environment.tools=python"], "data.eval.0 has no environment"),
        (["environment.max_turn=2"], "nearest valid one is environment.max_turns"),
        (["environment.tools=calculater"], "environment.tools: must be calculator, python"),
        (["environment.secrets=[key]"], "secrets names 'key'"),
        (["environment_factory=x"], "counterpart is environment.factory"),
    ],
)
def test_a_wrong_section_is_refused_with_its_cause(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(BASE | {"environment": GAME}, overrides)


@pytest.mark.parametrize("holder", ["", "data.train.0."])
@pytest.mark.parametrize(
    ("change", "effects"),
    [
        ("factory=moved/game.py:Game", []),
        ("start_timeout=5", ["none"]),
        ("max_failure_rate=1", ["none"]),
        ("timeout=5", ["unknown"]),
        ("max_concurrent=2", ["rounding"]),
        ("max_turns=2", ["experiment"]),
        ("tools=[python]", ["experiment"]),
        ("settings.path=elsewhere", ["experiment"]),
    ],
)
def test_a_resume_knows_what_each_change_does(holder, change, effects):
    before = BASE | {"rewards": ["math"]}
    first = f"{holder}environment={json.dumps(GAME)}"
    configs = load_config(before, [first]), load_config(before, [first, f"{holder}environment.{change}"])
    assert [found.effect for found in changed_settings(*configs)] == effects


def test_objects_are_saved_by_name_and_must_be_passed_again():
    class Game:
        pass

    config = load_config(BASE, {"environment.tools": [lambda: 1], "environment.factory": Game, "output_dir": "run"})
    with RunFolder(config, False) as folder:
        folder.begin(0, {})
    saved = as_config(yaml.safe_load(Path("run/config.yaml").read_text())).environment
    assert (saved.tools, saved.factory) == (["object:lambda"], "object:Game")
    assert how_to_resume(folder, "my.yaml", []).startswith("the same call of grpo.train")
    with pytest.raises(InputError, match="Game was a Python object"):
        load_config("run/config.yaml")


def test_secrets_stay_out_of_the_folder_and_out_of_messages(monkeypatch):
    monkeypatch.setenv("LOGIN", "open-sesame-1")
    monkeypatch.setenv("OTHER", "open-sesame-3")
    environment = GAME | {"settings": {"key": "open-sesame-2", "login": "${LOGIN}", "size": "large"}}
    overrides = {"environment.secrets": ["key"], "data.eval.0.environment": GAME | {"settings": {"a": "${OTHER}"}}}
    # The second start no longer declares the secret, which stays one.
    for given in (overrides, overrides | {"environment.secrets": []}):
        config = load_config(BASE | {"environment": environment, "output_dir": "run"}, given)
        with RunFolder(config, True) as folder:
            folder.begin(0, {})
        saved = yaml.safe_load(Path("run/config.yaml").read_text())["environment"]["settings"]
        assert saved == {"key": "${GRPO_KEY}", "login": "${LOGIN}", "size": "large"}
        assert "sesame" not in folder.secrets.scrub("open-sesame-1 open-sesame-2 open-sesame-3")


def test_an_ablation_varies_the_environment(tmp_path):
    base = BASE | {"rewards": ["math"], "environment": {"tools": ["calculator"]}}
    arms = {
        "none": {"environment": None},
        "short": {"environment": {"max_turns": 2}},
        "own": {"environment.tools": "t.py:f"},
    }
    (tmp_path / "specs").mkdir()
    Path("specs/s.yaml").write_text(yaml.safe_dump({"base": base, "arms": arms, "seeds": [0]}))
    found = {run.arm: run.config.environment for run in plan_runs(load_spec("specs/s.yaml", []))}
    assert found["none"] is None
    assert (found["short"].tools, found["short"].max_turns) == (["calculator"], 2)
    assert found["own"].tools == [f"{tmp_path}/specs/t.py:f"]
