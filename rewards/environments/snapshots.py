"""Carries an environment's last state from its episode's process to a reward's."""

import io
import pickle
from pathlib import Path
from typing import Any

from rewards.importing import import_file


def take(environment: Any, file: str | None) -> bytes:
    """`file` is the factory's, if the config names one. Attributes that cannot be pickled are left out."""
    import cloudpickle

    def can_pickle(value: Any) -> bool:
        try:
            cloudpickle.dumps(value)
        except MemoryError:
            raise
        except Exception:  # a lock, a connection or a process, each with an error of its own
            return False
        return True

    if not can_pickle(environment):
        kept = {name: value for name, value in vars(environment).items() if can_pickle(value)}
        environment = object.__new__(type(environment))
        vars(environment).update(kept)
    return pickle.dumps((file, file and import_file(Path(file)).__name__, cloudpickle.dumps(environment)))


def restore(snapshot: bytes) -> Any:
    file, name, pickled = pickle.loads(snapshot)
    # The reward's own file may have taken the name that this file had in the episode's process.
    names = {name: import_file(Path(file)).__name__} if file else {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(names.get(module, module), name)

    return Unpickler(io.BytesIO(pickled)).load()
