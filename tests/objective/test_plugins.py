"""Naming, loading, sending and checking a user's parts of the objective."""

import functools
import hashlib
import importlib
import pickle
import shutil
import sys
import threading

import pytest
import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.loading import load_config
from grpo.errors import InputError
from grpo.objective.advantages import advantages
from grpo.objective.notices import notices
from grpo.objective.plugin_check import check_plugins
from grpo.objective.surrogates import SURROGATES, surrogate
from grpo.runs.folder import as_config
from grpo.runs.resume import changed_settings
from tests.support.own_objective import restated

pytestmark = pytest.mark.quick

BASE = {"model": {"name": "m"}, "data": {"train": "arithmetic"}, "rewards": ["math"]}


def of(settings, rewards):
    scored = torch.tensor([[[reward is not None] for reward in rewards]])
    values = torch.tensor([[reward or 0.0 for reward in rewards]])
    return advantages(settings, values, torch.zeros(scored.shape), scored).flatten().tolist()


def write_files(folder, factor, opening=""):
    folder.mkdir(exist_ok=True)
    (folder / "beside.py").write_text(f"{opening}\ndef factor(): return {factor}")
    (folder / "mine.py").write_text("import beside\ndef advantage(rewards): return beside.factor() * rewards")
    return {"advantage": f"{folder}/mine.py:advantage"}


def test_an_advantage_sees_only_the_scored_samples():
    settings = AlgorithmSettings(advantage=lambda rewards, offset=10: rewards.mul_(len(rewards)) + offset)
    assert of(settings, [1.0, None, 0.0, 2.0]) == [13, 0, 10, 16]
    assert of(settings, [None, None]) == [0, 0]


def test_paths_are_relative_to_the_config_file(tmp_path):
    write_files(tmp_path, 2)
    (tmp_path / "config.yaml").write_text(
        "{model: {name: m}, data: {train: arithmetic}, rewards: [math], algorithm: "
        "{advantage: 'mine:advantage', surrogate: 'mine.py:s', kl: {term: 'mine.py:k', place: reward}}}"
    )
    config = load_config(tmp_path / "config.yaml")
    assert [plugin.file for plugin in config.algorithm.plugins] == [tmp_path / "mine.py"] * 3
    assert of(config.algorithm, [1.0]) == [2]
    assert as_config(config.model_dump()).algorithm.model_dump() == config.algorithm.model_dump()


def test_each_run_imports_its_own_files_and_leaves_nothing_behind(tmp_path):
    path = list(sys.path)
    for folder, factor in (("a", 2), ("b", 3), ("a", 45)):  # namesakes, and then an edit
        assert of(AlgorithmSettings(**write_files(tmp_path / folder, factor)), [1.0]) == [factor]
    assert sys.path == path
    assert not {"mine", "beside"} & set(sys.modules)


@pytest.mark.parametrize("as_object", [False, True])
def test_the_code_travels_to_a_node_that_lacks_the_files(tmp_path, monkeypatch, as_object):
    given = write_files(tmp_path / "code", 2)
    if as_object:
        monkeypatch.syspath_prepend(tmp_path / "code")
        given = {"advantage": importlib.import_module("mine").advantage}
    sent = pickle.dumps(AlgorithmSettings(**given))
    shutil.rmtree(tmp_path / "code")
    for name in ("mine", "beside"):
        sys.modules.pop(name, None)
    assert of(pickle.loads(sent), [1.0]) == [2]


def test_the_fingerprint_is_of_the_file_as_it_was_loaded(tmp_path):
    given = write_files(tmp_path, 2)
    loaded, content = AlgorithmSettings(**given), (tmp_path / "mine.py").read_bytes()
    check_plugins(loaded, 2)
    (tmp_path / "mine.py").write_bytes(content + b"  # edited")
    assert loaded.advantage.fingerprint == hashlib.sha256(content).hexdigest()
    assert AlgorithmSettings(**given).advantage.fingerprint != loaded.advantage.fingerprint


def test_a_file_that_cannot_be_pickled_is_imported_again(tmp_path):
    settings = AlgorithmSettings(**write_files(tmp_path, 2, "import functools\n@functools.cache"))
    assert of(pickle.loads(pickle.dumps(settings)), [1.0]) == [2]


def test_a_resume_compares_objects_by_their_names():
    def saved(function):
        return as_config(load_config(BASE, {"algorithm.surrogate": function}).model_dump())

    assert changed_settings(saved(lambda policy: policy), saved(lambda policy: policy)) == []
    assert [change.effect for change in changed_settings(saved(lambda policy: policy), saved(of))] == ["experiment"]


@pytest.mark.parametrize("name", SURROGATES)
def test_a_built_in_surrogate_is_a_valid_plugin(name, notes):
    own = AlgorithmSettings(surrogate=f"grpo.objective.surrogates:{SURROGATES[name].__name__}")
    check_plugins(own, 4)
    policy, old, gains = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    found = (
        surrogate(s, policy, old, gains, policy < 9, sampler=old) for s in (own, AlgorithmSettings(surrogate=name))
    )
    assert all(map(torch.equal, *found))
    assert notes == []


@pytest.mark.parametrize(
    "algorithm",
    [
        restated("normalised", "token_ratio", "k3"),
        restated("leave_one_out", term="k1", place="reward"),
        restated(term="k3", level="sequence"),
        {"advantage": "grpo.objective.advantages:leave_one_out"},
        {"advantage": functools.partial(lambda rewards, scale: scale * rewards, scale=2)},
        {"surrogate": lambda policy, /, **more: -policy * more["advantages"] / more["mask"].sum(-1, keepdim=True)},
        {"kl": {"term": lambda policy, reference: (policy - reference).detach(), "place": "reward"}},
    ],
)
def test_the_check_passes_sound_plugins(algorithm, notes):
    check_plugins(AlgorithmSettings(**algorithm), 4)
    assert notes == []


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("key", "function", "words"),
    [
        ("advantage", lambda rewards: rewards.mean(), r"wrong shape, \[\]. It must be \[4\]"),
        ("advantage", lambda rewards: rewards.tolist(), "returned a list"),
        ("advantage", lambda rewards: (rewards - rewards.mean()) / rewards.std(), r"NaN .* rewards \[0, 0, 0, 0\]"),
        ("advantage", lambda scores: scores, "asks for 'scores'. Its parameters may be: rewards, lengths"),
        ("advantage", lambda rewards: 1 / 0, r"ZeroDivisionError: .*test_plugins.py, line \d+"),
        ("advantage", lambda rewards: LOCK and rewards, "cannot be sent to the learner"),
        ("advantage", "/nowhere/mine.py:f", "does not exist"),
        ("advantage", restated("missing")["advantage"], "has no function 'missing'. It defines: group_mean"),
        ("surrogate", lambda policy: policy.sum(-1), "wrong shape"),
        ("surrogate", lambda policy: policy.T, "wrong shape"),
        ("surrogate", lambda old, advantages: -old * advantages, "no gradient"),
        ("surrogate", lambda policy, advantages: policy / advantages, "value that is NaN or infinite at the start"),
        ("surrogate", lambda policy, old: policy / old, "NaN or infinite in the padding"),
        ("surrogate", lambda policy, mask: torch.where(mask, (-policy).sqrt(), 0), "gradient .* in the padding"),
        ("surrogate", lambda policy, mask: policy / mask.sum(), "other samples of its micro-batch"),
        ("surrogate", lambda policy, advantages: policy * (advantages - advantages.mean(0)), "other samples"),
        ("surrogate", lambda policy: policy / policy.shape[1], "amount of padding"),
        ("surrogate", lambda policy, reference: policy - reference, "algorithm.kl.measure=estimates"),
        ("kl.term", lambda policy, reference: (policy - reference).mean(), "wrong shape"),
        ("kl.term", lambda policy, reference: (policy - reference).detach(), "no gradient"),
        ("kl.term", lambda policy, reference: (policy - reference).square().sqrt(), "gradient that is NaN .* start"),
    ],
)
def test_the_check_names_the_fault(key, function, words):
    config = load_config(BASE | {"algorithm": {"name": "dr_grpo"}}, {f"algorithm.{key}": function})
    with pytest.raises(InputError, match=rf"^algorithm.{key} \(.*{words}"):
        check_plugins(config.algorithm, 4)


@pytest.mark.parametrize(
    ("algorithm", "size", "words"),
    [
        (restated("group_mean"), 1, "raise rollout.group_size"),
        ({"advantage": lambda rewards: rewards - rewards.topk(2).values[1]}, 4, "with unscored samples"),
        ({"surrogate": lambda policy: policy * torch.rand_like(policy)}, 4, "other values each time"),
    ],
)
def test_the_check_warns_of_what_may_be_meant(algorithm, size, words, notes):
    check_plugins(AlgorithmSettings(**algorithm), size)
    assert [words in str(note) for note in notes] == [True]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"algorithm.advantage": "mine"}, "algorithm.advantage: must be file.py:name"),
        ({"algorithm.surrogate": "mine.py"}, "is not one of token-ratio, .* file.py:name"),
        ({"algorithm.surrogate": dict}, "is a class"),
        ({"algorithm.surrogate": "<python object>:lambda"}, "was a Python object"),
        ({"algorithm.kl.place": "reward"}, "contradicts k3-as-loss"),
        ({"algorithm.kl": {"term": "a.py:f", "importance_weighted": True}}, "can ask for `old`"),
        ({"rollout.group_size": 1}, "makes every advantage zero"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        load_config(BASE, overrides)


def test_an_advantage_of_ones_own_may_have_groups_of_one():
    assert load_config(BASE, ["rollout.group_size=1", "algorithm.advantage=a.py:f"]).rollout.group_size == 1


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [
        (restated("group_mean", "token_ratio", "k3"), None),
        (restated("group_mean") | {"baseline": "leave-one-out"}, "algorithm.baseline does nothing"),
        (restated("group_mean") | {"scale": "group"}, "scaled again"),
        (restated(surrogate="token_ratio") | {"clip": {"dual": 3.0}}, "algorithm.clip does nothing"),
        ({"surrogate": lambda policy, settings: policy, "clip": {"high": 0.3}}, None),
        (restated(surrogate="token_ratio") | {"old_kl": {"penalty": 0.1}}, "cannot take away a clip"),
        (restated(surrogate="token_ratio") | {"dynamic_sampling": {"enabled": True}}, "would have a gradient"),
        ({"kl": {"place": "loss"}}, "without a term"),
    ],
)
def test_a_setting_that_a_plugin_makes_meaningless_gets_a_note(algorithm, words):
    given = notices(AlgorithmSettings(name="dr_grpo", **algorithm), updates=2)
    assert [words in line for line in given] == ([True] if words else [])
