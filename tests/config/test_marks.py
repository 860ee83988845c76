"""Each setting says what it affects."""

import pytest

from grpo.config.keys import REWARD_KINDS, all_keys, is_marked, marks, section_type
from rewards.marks import Mark

pytestmark = pytest.mark.quick


def test_every_setting_has_one_mark():
    settings = {key: field for key, field in all_keys().items() if not section_type(field)}
    assert len(settings) > 200
    assert [key for key, field in settings.items() if len(marks(field) & ~Mark.FILES) != 1] == []


@pytest.mark.parametrize("kind", REWARD_KINDS.values())
def test_the_kinds_of_reward_agree_on_a_key(kind):
    known = all_keys()
    assert [name for name, field in kind.model_fields.items() if marks(field) != marks(known[f"rewards.{name}"])] == []


@pytest.mark.parametrize(
    ("key", "mark"),
    [
        ("rewards.1.headers.Authorization", Mark.UNKNOWN),
        ("rewards.0.workers", Mark.NOTHING),
        ("rewards.0.settings.workers", Mark.EXPERIMENT),
        ("data.eval.0.environment.settings.timeout", Mark.EXPERIMENT),
        ("data.train.2.environment.timeout", Mark.UNKNOWN),
        ("data.train.0.path", Mark.FIXED | Mark.FILES),
        ("data.curriculum.retire_above", Mark.TRAINING),
        ("rollout.engine_args.max_num_batched_tokens", Mark.ROUNDING),
        ("teacher", Mark.EXPERIMENT),
        ("environment.files", Mark.EXPERIMENT),
    ],
)
def test_a_key_has_the_mark_of_the_setting_that_holds_it(key, mark):
    assert [each for each in Mark if is_marked(key, each)] == list(mark)
