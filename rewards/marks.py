"""What a setting affects. Each says so once, in its type, as in `seed: Experiment[int]`.

A resume, a fork, an ablation's shared first evaluation and a report all go by these marks.
"""

from enum import Flag, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class Mark(Flag):
    EXPERIMENT = auto()  # what is learned or measured, from the first evaluation on
    TRAINING = auto()  # the experiment, but only once training has begun
    FIXED = auto()  # the experiment, in a way that a checkpoint fixes: its weights, or its position in the data
    DURATION = auto()  # where the run ends
    ROUNDING = auto()  # the last bits, or which samples are drawn, but not what they are drawn from
    NOTHING = auto()  # no weight and no measurement
    UNKNOWN = auto()  # perhaps a reward. Such a setting is often mended between a failure and the resume.
    FILES = auto()  # beside another mark: it names files, which may move, as their content is compared


Experiment = Annotated[T, Mark.EXPERIMENT]
Training = Annotated[T, Mark.TRAINING]
Fixed = Annotated[T, Mark.FIXED]
Duration = Annotated[T, Mark.DURATION]
Rounding = Annotated[T, Mark.ROUNDING]
Nothing = Annotated[T, Mark.NOTHING]
Unknown = Annotated[T, Mark.UNKNOWN]
Files = Annotated[T, Mark.FILES]
