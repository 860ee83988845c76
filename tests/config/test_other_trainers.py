import ast
import dataclasses
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import yaml
from typer.testing import CliRunner

from grpo import InputError
from grpo.cli import app
from grpo.config import error_messages
from grpo.config.error_messages import Answer, answers
from grpo.config.keys import all_keys, without_positions
from grpo.config.loading import load_config
from rewards.secret_fields import leaves

pytestmark = pytest.mark.quick

MINIMAL: dict[str, Any] = {"model": {"name": "org/model"}, "data": {"train": "a.jsonl"}, "rewards": [{"name": "math"}]}
PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
TRL, VERL = answers("TRL"), answers("verl")


def refusal(*overrides: str, **sections: Any) -> str:
    with pytest.raises(InputError) as caught:
        load_config(MINIMAL | sections, overrides)
    return str(caught.value)


def verdict(answer: Answer) -> str:
    return f"counterpart is {answer.counterpart}." if answer.counterpart else "there is none"


@pytest.fixture(scope="module")
def trl() -> ModuleType:
    return pytest.importorskip("trl")


@pytest.mark.parametrize("arguments", ["GRPOConfig", "RLOOConfig", "ModelConfig", "ScriptArguments"])
def test_every_field_of_trl_is_answered_in_every_section(trl: ModuleType, arguments: str) -> None:
    names = [field.name for field in dataclasses.fields(getattr(trl, arguments))]
    assert [name for name in names if name not in TRL] == []
    for section in ("", "train.", "rollout.", "algorithm.", "data.", "model.", "lora.", "checkpoint.", "logging."):
        ours = [name for name in names if section + name in all_keys()]
        assert [TRL[name].counterpart for name in ours] == [section + name for name in ours]
        foreign = [name for name in names if name not in ours]
        message = refusal(*(f"{section}{name}=1" for name in foreign))
        lines = dict(line.split(": ", 1) for line in message.splitlines())
        for name in foreign:
            trainer = "verl" if section + name in VERL else "TRL"
            assert lines[section + name].startswith(f"this is {trainer}'s ")
            assert verdict(TRL[name]) in lines[section + name]
        assert "nearest" not in message


def test_every_listed_key_of_verl_is_answered() -> None:
    for key in VERL.keys() - all_keys().keys():
        message = refusal(f"{key}=1")
        assert message.startswith(f"{key}: this is verl's {key}.")
        assert verdict(VERL[key]) in message
        assert "nearest" not in message


def test_every_key_that_an_answer_names_exists() -> None:
    sections = "|".join(key for key in all_keys() if "." not in key)
    for answer in [*TRL.values(), *VERL.values()]:
        named = re.findall(rf"(?<![\w.])(?:{sections})(?:\.\w+)+", answer.note)
        if answer.counterpart and not answer.counterpart.startswith("the "):  # a flag, a command or an argument
            named.append(answer.counterpart)
        assert [key for key in named if without_positions(key.replace(".N.", ".")) not in all_keys()] == [], answer


def test_every_setting_that_an_answer_spells_out_is_accepted() -> None:
    for answer in [*TRL.values(), *VERL.values()]:
        for sentence in answer.note.split(". "):
            load_config(MINIMAL, re.findall(r"(?:algorithm|train)(?:\.\w+)+=[\w-]+", sentence))


def test_no_name_is_listed_twice() -> None:
    for table, file in ((TRL, "trl_keys.yaml"), (VERL, "verl_keys.yaml")):
        entries = yaml.safe_load(Path(error_messages.__file__).with_name(file).read_bytes())
        assert len(table) == sum(len(place[-1].split()) for place, _ in leaves(entries))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("num_train_epochs=3", ["TRL", "counterpart is train.passes.", "Do not use train.epochs"]),
        ("train.num_train_epochs=3", ["counterpart is train.passes."]),
        ("trian.num_train_epochs=3", ["counterpart is train.passes."]),
        ("trainer.num_train_epochs=3", ["counterpart is train.passes."]),
        ("num_train_epoch=3", ["looks like TRL's num_train_epochs", "counterpart is train.passes."]),
        ("num_iterations=2", ["counterpart is train.epochs."]),
        ("max_completion_length=9", ["counterpart is rollout.max_new_tokens."]),
        ("data.max_completion_length=9", ["counterpart is rollout.max_new_tokens."]),
        ("eval.max_completion_length=9", ["For evaluation it is eval.max_new_tokens."]),
        ("max_prompt_length=9", ["counterpart is data.max_prompt_tokens.", "dropped"]),
        ("beta=0", ["counterpart is algorithm.kl.beta.", "algorithm.kl.term=none"]),
        ("epsilon=0.1", ["counterpart is algorithm.clip.low.", "algorithm.clip.high"]),
        ("loss_type=dapo", ["counterpart is algorithm.aggregation.", "token-mean for dapo"]),
        ("per_device_train_batch_size=8", ["counterpart is train.prompts_per_step.", "/ num_generations"]),
        ("importance_sampling_level=sequence", ["counterpart is algorithm.surrogate."]),
        ("peft_config={r: 8}", ["counterpart is lora.rank."]),
        ("peft_config={bias: all}", ["there is none"]),
        ("model_init_kwargs={attn_implementation: eager}", ["there is none"]),
        ("generation_kwargs={stop: [a]}", ["counterpart is rollout.stop."]),
        ("lora.target_modules=[q_proj]", ["counterpart is lora.targets."]),
        ("lora.dropout=0.1", ["there is none"]),
        ("rollout.min_p=0.1", ["there is none"]),
        ("logging_steps=1", ["there is none"]),
        ("rewards.0.epsilon=1", ["TRL's epsilon", "under `settings`"]),
        ("epochs=3", ["write train.passes", "train.epochs repeats"]),
        ("train.num_epochs=3", ["write train.passes", "train.epochs repeats"]),
        ("trainer.epochs=3", ["write train.passes", "train.epochs repeats"]),
        ("trainer.total_epochs=3", ["verl", "counterpart is train.passes."]),
        ("train.total_epochs=3", ["verl", "counterpart is train.passes."]),
        ("trainer.steps=3", ["Write train.steps."]),
        ("actor_rollout_ref.actor.ppo_epochs=2", ["counterpart is train.epochs."]),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=8", ["counterpart is train.minibatches.", "not their size"]),
        ("actor_rollout_ref.rollout.val_kwargs.temperature=0", ["counterpart is eval.temperature."]),
        ("optim.lr=1e-5", ["counterpart is train.learning_rate."]),
        ("rollout.n=8", ["counterpart is rollout.group_size."]),
        ("model.path=a/b", ["counterpart is model.name."]),
        ("data.max_response_length=9", ["counterpart is rollout.max_new_tokens."]),
        ("+data.apply_chat_template_kwargs.enable_thinking=false", ["counterpart is data.chat_template_kwargs."]),
        ("critic.optim.lr=1e-5", ["there is none", "No critic"]),
        ("critic.ppo_epochs=2", ["there is none"]),
        ("actor_rollout_ref.ref.seed=1", ["section of verl's", "there is none"]),
        ("algorithm.aggregation=seq-mean-token-mean", ["sample-mean for seq-mean-token-mean"]),
        ("algorithm.aggregation=dr_grpo", ["constant for dr_grpo"]),
        ("algorithm.scale=false", ["none for false"]),
        ("algorithm.kl.term=low_var_kl", ["k3-as-loss for low_var_kl"]),
    ],
)
def test_a_key_or_value_with_a_misleading_look_alike_gets_its_true_answer(override: str, words: list[str]) -> None:
    message = refusal(override)
    assert all(word in message for word in words), message
    assert "nearest" not in message


@pytest.mark.parametrize(
    ("override", "valid"),
    [
        ("evl.temperature=1", "eval.temperature"),
        ("evaluation.top_p=1", "eval.top_p"),
        ("trian.learning_rate=1", "train.learning_rate"),
        ("train.warmup_step=1", "train.warmup_steps"),
        ("train.adam_beta=1", "train.adam_beta"),
        ("reward=[math]", "rewards"),
        ("train.epoch=2", "train.epochs. For passes over the data, write train.passes"),
    ],
)
def test_a_misspelling_of_ours_is_not_taken_for_theirs(override: str, valid: str) -> None:
    assert f"The nearest valid one is {valid}" in refusal(override)


def test_every_leaf_of_a_nested_file_is_answered(tmp_path: Path) -> None:
    theirs = {
        "actor_rollout_ref": {"actor": {"optim": {"lr": 1e-6}, "mystery": 1}, "rollout": {"n": 4}},
        "algorithm": {"kl_ctrl": {"kl_coef": 0.1, "target_kl": 1}},
        "grpo_args": {"num_generations": 4, "fp16": True},
        "trainer.total_epochs": 2,
    }
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(MINIMAL | theirs))
    with pytest.raises(InputError) as caught:
        load_config(tmp_path / "a.yaml")
    assert dict(re.findall(r"^(\S+): .*?(?:counterpart|there) is ([\w.]*\w)", str(caught.value), re.MULTILINE)) == {
        "actor_rollout_ref.actor.optim.lr": "train.learning_rate",
        "actor_rollout_ref.actor.mystery": "none",
        "actor_rollout_ref.rollout.n": "rollout.group_size",
        "algorithm.kl_ctrl.kl_coef": "algorithm.kl.beta",
        "algorithm.kl_ctrl.target_kl": "algorithm.kl.target",
        "grpo_args.num_generations": "rollout.group_size",
        "grpo_args.fp16": "none",
        "trainer.total_epochs": "train.passes",
    }


def test_their_key_that_is_one_of_our_sections_lists_its_keys() -> None:
    assert "this is a section, with the keys name" in refusal(model="org/model")


def rows(heading: str) -> list[list[str]]:
    text = PAGE.partition(f"## {heading}\n")[2].partition("\n#")[0]
    table = [line.replace("`", "").split("|")[1:-1] for line in text.splitlines() if line.startswith("| ")][1:]
    assert table
    return [[cell.strip() for cell in row] for row in table]


def test_the_pages_table_agrees_with_the_messages() -> None:
    for in_trl, in_verl, here, _ in rows("Settings that are easily confused"):
        for trainer, name in (("TRL", in_trl), ("verl", in_verl)):
            message = refusal(f"{name}=1")
            assert message.startswith(f"{name}: this is {trainer}'s ")
            assert f"counterpart is {here}." in message
    assert refusal("max_completion_length=512", "min_p=0.1") in PAGE


def test_the_page_gives_our_defaults() -> None:
    for key, default, _, _ in rows("Defaults that differ"):
        value: Any = load_config(MINIMAL)
        for part in key.split("."):
            value = getattr(value, part)
        assert value == yaml.safe_load(default), key


def test_the_pages_script_has_a_valid_config() -> None:
    script = re.search(r"^config = (\{.*?^\})", PAGE, re.MULTILINE | re.DOTALL)
    assert script
    assert load_config(MINIMAL | ast.literal_eval(script[1])).train.passes == 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train quickstart --num_train_epochs 3", "counterpart is train.passes."),
        ("check --max-completion-length=64", "counterpart is rollout.max_new_tokens."),
        ("eval quickstart --train.steps 3", "--train.steps is no flag of this command"),
        ("train quickstart --resum", "--resum is no flag of this command"),
    ],
)
def test_a_setting_given_as_a_flag_is_refused_with_what_to_write(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, arguments.split())
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert expected in done.stderr
    assert "key=value" in done.stderr
