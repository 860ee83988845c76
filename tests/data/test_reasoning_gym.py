import pytest

from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.loading import prepare, read_prompt_sets
from grpo.data.prompts import PromptEncoder
from rewards.user_code import UserCode
from tests.support.scoring import make_scorer, reward_input, score_groups
from tests.support.tiny import make_tokenizer


def test_reasoning_gym_tasks_are_judged_by_their_own_verifiers(notes):
    gym = pytest.importorskip("reasoning_gym")
    tasks = [{"path": "reasoning-gym:countdown", "settings": {"size": 3}}, {"path": "reasoning-gym:leg_counting"}]
    data = DataSettings(train=tasks, eval=tasks[:1], chat=False)
    with make_scorer("reasoning_gym") as scorer:
        (countdown, legs), (held_out,) = read_prompt_sets(data, UserCode(scorer, []), training=True)
        prepare(countdown, PromptEncoder(data, make_tokenizer()), scorer, None)
        assert not notes
        with pytest.raises(InputError, match="nearest are: countdown"):
            read_prompt_sets(DataSettings(train="reasoning-gym:countdwn"), UserCode(scorer, []), training=True)
        with pytest.raises(InputError, match="Its settings are: min_numbers"):
            read_prompt_sets(
                DataSettings(train=tasks[0] | {"settings": {"sise": 1}}), UserCode(scorer, []), training=True
            )
        assert [len(one.problems) for one in (countdown, legs, held_out)] == [3, 2000, 3]
        entry, problem = gym.create_dataset("countdown", size=3, seed=1)[0], countdown.problems[0]
        assert problem.content == entry["question"]
        # The first is right, but is not the text of the gold answer.
        texts = [f"So: <answer>({entry['answer']})</answer>", "<answer>1 + 1</answer>"]
        results = score_groups(
            scorer, [reward_input(text, answer=problem.answer, columns=problem.columns) for text in texts]
        )
        assert not any(result.failures for result in results)
        assert [result.total for result in results] == [1, gym.get_score_answer_fn("countdown")("1 + 1", entry)]
