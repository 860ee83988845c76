from collections import Counter

import pytest

from grpo.data.order import PromptOrder

pytestmark = pytest.mark.quick


def test_each_pass_covers_every_row_in_a_new_seeded_order():
    def order(seed):
        stream = PromptOrder([range(5), range(5, 20)], [None, None], seed)
        return [row for _ in range(20) for row in stream.take(3)]

    passes = [order(0)[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(rows) == list(range(20)) for rows in passes)
    assert passes[0] != passes[1] != passes[2]
    assert order(0) == order(0) != order(1)


def test_every_step_of_a_mix_has_its_weights_whatever_the_sources_sizes():
    stream = PromptOrder(["ab", range(1000)], [0.75, 0.25], seed=0)
    steps = [stream.take(8) for _ in range(50)]
    assert {sum(isinstance(item, str) for item in step) for step in steps} == {6}
    counts = Counter(item for step in steps for item in step)
    assert (counts["a"], counts["b"], len(counts)) == (150, 150, 102)


def test_without_shuffling_each_pass_is_in_the_order_of_the_file():
    assert PromptOrder([range(3), range(3, 5)], [None, None], 1, shuffle=False).take(7) == [0, 1, 2, 3, 4, 0, 1]
