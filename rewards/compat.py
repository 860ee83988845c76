"""The private names of other libraries that this package relies on."""

import os
import sys


def base_interpreter() -> str:
    """The real path of the Python that the virtual environment was made from. No public name gives it."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))
