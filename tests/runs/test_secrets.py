"""What is kept out of a run's folder, what is not, and folders in which an earlier release guessed at that."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import grpo
from grpo.config.loading import load_config
from grpo.data.verifiers import Verifiers
from grpo.experiments.report.study import read_run
from grpo.rollout.evaluation import write_pass_rates
from grpo.rollout.groups import sample_rows
from grpo.runs.folder import RunFolder
from grpo.runs.resume import Resume, how_to_resume, with_saved_defaults
from grpo.runs.secrets import find_secrets, start_user_code
from rewards.records import Progress, RewardError, RewardSetupError, Score
from rollout_workers.types import Sample
from tests.support.rollouts import rollout_of
from tests.support.runs import read_jsonl
from tests.support.scoring import reward_input

pytestmark = pytest.mark.quick
OWN = {"function": "reward.py:digits"}
HTTP = {"name": "http", "url": "https://judge.invalid/"}


@pytest.fixture(autouse=True)
def copy_of_version_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "moved"))


def start(rewards=None, error="", allow_changes=False):
    """Resumes `run` as far as its files go, by default from its own config.yaml."""
    config = with_saved_defaults(load_config("run/config.yaml", ["output_dir=run"], rewards), Path("run"))
    with RunFolder(config, True) as folder:
        kept = {"parameters": folder.facts["parameters"], "training_prompts": 1}
        Resume(folder, allow_changes).begin(kept)
        with pytest.raises(grpo.RunError), folder.recording_outcome():
            raise grpo.RunError(error)
    return folder


def saved_rewards():
    return yaml.safe_load(Path("run/config.yaml").read_text())["rewards"]


def as_an_earlier_release_saved(rewards):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"rewards": rewards}))


def on_disk():
    return b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_variables_declared_fields_and_the_processs_tokens_never_reach_the_folder(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "open-sesame-0")
    monkeypatch.setenv("JUDGE", "open-sesame-1")
    settings = {"word": "open-sesame-2", "more": [{"pin": "open-sesame-3", "size": 3}], "login": "${JUDGE}"}
    headers = {"Authorization": "Basic open-sesame-5", "X-Team": "open-sesame-7", "X-Key": "Bearer ${JUDGE}"}
    headers["Cookie"] = "a=${JUDGE}; b=open-sesame-8"
    rewards = [
        OWN | {"settings": settings, "secrets": ["word", "more.pin", "login"]},
        HTTP | {"url": "https://me:open-sesame-4@judge.invalid/", "headers": headers},
        HTTP | {"url": "https://judge.invalid/?k=open-sesame-6", "label": "other"},
        HTTP | {"url": "https://me:${JUDGE}@judge.invalid/?k=${JUDGE}", "label": "third"},
    ]
    error = " ".join(f"open-sesame-{n}" for n in range(9))
    folder = start(rewards, error, allow_changes=True)
    assert b"sesame" not in on_disk()
    assert json.loads(Path("run/run.json").read_text())["error"] == " ".join(["[hidden]"] * 9)
    saved = saved_rewards()
    assert saved[0]["settings"] == {
        "word": "${GRPO_WORD}",
        "more": [{"pin": "${GRPO_MORE_PIN}", "size": 3}],
        "login": "${JUDGE}",
    }
    assert saved[1]["headers"]["X-Key"] == "Bearer ${JUDGE}"
    assert [reward["url"] for reward in saved[1:]] == ["${GRPO_URL}", "${GRPO_URL_2}", rewards[3]["url"]]
    assert how_to_resume(folder, "my.yaml", ["a=b c"]).endswith(
        f"train my.yaml 'a=b c' output_dir={folder.path} --resume"
    )
    for again in (None, rewards):  # from config.yaml, and from the user's own
        start(again, error * bool(again))
        assert (saved_rewards(), b"sesame" in on_disk()) == (saved, False)


@pytest.mark.parametrize("word", ["banana", "${GRPO_SECRET_WORD}"])
def test_a_setting_that_only_sounds_secret_is_saved_and_may_not_change(word):
    settings = {"secret_word": word, "max_tokens": 1000000, "stop_token": "<|end|>", "answer_key": "solution"}
    settings |= {
        "tokenizer": "org/name",
        "url": "https://judge.invalid/?model=a",
        "passes": "several",
        "yes_token": "Yes",
        "reference_key": "strict_ref",
        "secret_max": 1000000,
        "secret": 42,
    }
    start([OWN | {"settings": settings}], allow_changes=True)
    assert saved_rewards()[0]["settings"] == settings
    with pytest.raises(grpo.InputError, match=r"secret_word: '.*' in the run, 'cherry' now"):
        start([OWN | {"settings": settings | {"secret_word": "cherry"}}])


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {name: "open-sesame-31415926"}
            for name in ("api_key", "key", "token", "client_secret", "privateKey", "reward_key", "judge_token", "pwd")
        ),
        {"clients": [{"x-api-key": "open-sesame-31415926"}]},
        {"auth": {"word": "open-sesame-31415926"}},
        {"url": "https://open-sesame-31415926@judge.invalid/"},
        {"headers": [["Authorization", "Bearer open-sesame-31415926"]]},
        {"password": 31415926},
        {"url": "postgresql://me:open-sesame-31415926@db.invalid/rows"},
        {"url": "https://judge.invalid/?model=a&api_key=open-sesame-31415926"},
    ],
    ids=str,
)
def test_a_setting_that_is_named_as_a_credential_is_secret_without_being_declared(settings):
    start([OWN | {"settings": settings}], f"refused: {settings}", allow_changes=True)
    assert b"31415926" not in on_disk()
    config = load_config("quickstart", {"environment": {"tools": ["calculator"], "settings": settings}})
    assert "31415926" not in repr(find_secrets(config).hide(config.model_dump()))


def test_a_key_that_an_earlier_release_saved_is_in_no_report_and_a_resume_takes_it_out(notes):
    as_an_earlier_release_saved([OWN | {"function": "../reward.py:digits", "settings": {"api_key": "open-sesame"}}])
    assert "sesame" not in repr(read_run(Path("run"), "").config)
    start()
    assert b"sesame" not in on_disk()
    assert "To use that file, set GRPO_API_KEY." in "\n".join(notes)


def test_a_value_can_be_declared_secret_later():
    start([OWN | {"settings": {"word": "open-sesame"}}], allow_changes=True)
    start([OWN | {"settings": {"word": "open-sesame"}, "secrets": ["word"]}])
    assert saved_rewards()[0]["settings"] == {"word": "${GRPO_WORD}"}


@pytest.mark.parametrize(
    ("settings", "message"), [({"key": "a"}, "'kye', and `settings` has: key"), ({"kye": 1234}, "in quotes")]
)
def test_a_declaration_that_would_hide_nothing_is_refused(settings, message):
    with pytest.raises(grpo.InputError, match=message):
        load_config("run/config.yaml", rewards=[OWN | {"settings": settings, "secrets": ["kye"]}])


def test_what_an_earlier_release_left_out_stays_out_and_what_it_saved_stays_in(notes):
    def rewards(key, argument, header):
        return [
            OWN | {"settings": {"api_key": key, "arguments": ["--api-key", argument], "size": "large"}},
            HTTP | {"url": "https://judge.invalid/?model=a", "headers": {"Authorization": header, "X-Team": "blue"}},
        ]

    original = rewards("open-sesame-0", "open-sesame-1", "Bearer open-sesame-2")
    theirs = rewards("${GRPO_API_KEY}", "${GRPO_ARGUMENTS_API_KEY}", "${GRPO_AUTHORIZATION}")
    as_an_earlier_release_saved(theirs)
    for config in (original, None, original):
        notes.clear()
        start(config, "open-sesame-0 open-sesame-1 open-sesame-2" * bool(config))
        assert b"sesame" not in on_disk()
        assert all(saved.items() >= entry.items() for saved, entry in zip(saved_rewards()[1:], theirs[1:], strict=True))
        assert saved_rewards()[0]["settings"] == theirs[0]["settings"]
        assert ("rewards.0.settings.arguments.1: the run kept its value secret" in "\n".join(notes)) == bool(config)
    start(original[::-1], allow_changes=True)
    assert b"sesame" not in on_disk()


def test_a_rewards_texts_are_saved_without_secrets_and_cut_to_length(monkeypatch):
    key = "open-sesame-" + "0123456789" * 4
    monkeypatch.setenv("JUDGE", key)
    texts = {"f/why": f"Sent {key}.", "f/long": "x" * 1980 + key + "x" * 50}
    scores = [Score(1, {"f": 1}, {}, {"f": f"raised status 401: 'bad {key[:30]}'"}, texts), Score(0, {"f": 0})]
    sample = Sample([1], [0.0], "stop", 0)
    layout = SimpleNamespace(rewards=("f",), verifiers=Verifiers(("f",)), environment=None)
    problem = SimpleNamespace(number=1, content="?", answer=None, columns={"prompt": "?"}, layout=layout, pictures={})
    rollouts = [rollout_of(sample, score, "a") for score in scores]
    groups = [SimpleNamespace(source="s", prompt=SimpleNamespace(problem=problem), rollouts=rollouts)]
    folder = start([OWN | {"settings": {"login": "${JUDGE}"}}], allow_changes=True)
    folder.logs.add_step(3, {}, sample_rows(groups, folder.secrets))
    config = load_config("run/config.yaml")
    write_pass_rates(Path("run/out.jsonl"), groups, config.eval, find_secrets(config))
    assert b"sesame" not in on_disk()
    kept = {"f/why": "Sent [hidden].", "f/long": "x" * 1980 + "[hidden]" + "x" * 11 + "…"}
    for rows in (read_jsonl(Path("run/samples/step-000003.jsonl")), read_jsonl(Path("run/out.jsonl"))[0]["samples"]):
        assert [row.get("reward_texts") for row in rows] == [kept, None]
        assert [row["rewards"] for row in rows] == [{"f": 1}, {"f": 0}]


LEAKING = """
def scoring(completion, key):
    raise ValueError(f"bad key {key.strip()}!")

class Loading:
    def __init__(self, key):
        scoring("", key)

    def step(self, action): ...
"""


@pytest.mark.parametrize("part", ["scoring", "Loading", "environment"])
def test_what_the_terminal_shows_of_a_failure_has_no_secret(part, monkeypatch, notes):
    monkeypatch.setenv("MINE", "open-sesame\n")
    Path("leaking.py").write_text(LEAKING)
    own = {"settings": {"key": "${MINE}"}}
    changes = {"rewards": [own | {"function": f"leaking.py:{part}"}]}
    if part == "environment":
        changes = {"rewards": [], "environment": own | {"factory": "leaking.py:Loading"}}
    config = load_config("quickstart", changes)
    with start_user_code(config) as code, pytest.raises((RewardError, RewardSetupError)) as caught:  # noqa: PT012
        _ = [environment.description for environment in code.environments]
        code.scorer.score([[reward_input("open-sesame", rewards=(part,))] * 2], Progress())
    assert len(notes) == (part == "scoring")
    for message in (str(caught.value), *notes):
        assert ("bad key [hidden]!" in message, "sesame" in message) == (True, False)
