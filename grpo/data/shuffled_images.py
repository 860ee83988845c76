"""The control `shuffled-images`. What a model gains with the wrong images is not owed to looking at them."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from grpo.data.pictures import Picture
from grpo.data.problems import Problem, with_texts
from grpo.errors import InputError
from rewards.image_marks import MARK


def with_other_images(problems: Sequence[Problem], seed: int) -> list[Problem]:
    """Each distinct image gives way to another, the same wherever it is shown. So each is still shown somewhere."""
    distinct = {digest: picture for problem in problems for digest, picture in problem.pictures.items()}
    if len(distinct) == 1:
        name = problems[0].layout.name
        raise InputError(f"The control shuffled-images needs two different images, and {name} has one. Remove it.")
    owners = defaultdict[str, list[int]](list)
    for number, problem in enumerate(problems):
        for digest in problem.pictures:
            owners[digest].append(number)
    order = sorted(distinct)
    random.Random(f"shuffled-images {seed}").shuffle(order)

    def other(place: int) -> Picture:
        """The next in the order that no row shows beside it, if there is one."""
        beside = {digest for number in owners[order[place]] for digest in problems[number].pictures}
        later = (order[(place + step) % len(order)] for step in range(1, len(order)))
        return distinct[next((digest for digest in later if digest not in beside), order[(place + 1) % len(order)])]

    swaps = {digest: other(place) for place, digest in enumerate(order)}
    return [_swapped(problem, swaps) if problem.pictures else problem for problem in problems]


def _swapped(problem: Problem, swaps: dict[str, Picture]) -> Problem:
    """The image column changes too, or an environment could show the row's own from there."""

    def swap(text: str) -> str:
        return MARK.sub(lambda found: repr(swaps[found[1]]) if found[1] in problem.pictures else found[0], text)

    cells = problem.cells
    if problem.layout.images and (column := problem.layout.images.column) and (cell := cells.get(column)):
        cells = cells | {column: [swaps[p.digest] for p in cell] if isinstance(cell, list) else swaps[cell.digest]}
    pictures = {swaps[digest].digest: swaps[digest] for digest in problem.pictures}
    return replace(problem, content=with_texts(problem.content, swap), pictures=pictures, cells=cells, original=problem)
