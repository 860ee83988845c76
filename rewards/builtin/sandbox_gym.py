"""In the sandbox: reasoning-gym's verifiers, some of which evaluate an answer as Python.

The package takes seconds to import, so this process does that once, and a fork of it scores each answer. Requests come
as pickles on stdin. Replies are lines of JSON on stdout, as nothing that leaves the sandbox may be unpickled.
"""

import contextlib
import importlib
import json
import os
import pickle
import signal
import sys
from functools import cache
from typing import Any, NoReturn

LONGEST_REPLY = 4096


def main(limits: dict[str, Any]) -> None:
    importlib.import_module("sandbox_main").confine(limits)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(nowhere, descriptor)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    sys.path += pickle.load(requests)
    gym = importlib.import_module("reasoning_gym")
    os.dup2(nowhere, 2)  # only now, so that a failed import is shown
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a sandbox's first process gets no signal that it does not handle
    task = cache(lambda name, settings: gym.create_dataset(name, **json.loads(settings)))
    print(json.dumps(list(gym.factory.DATASETS)), file=replies, flush=True)
    while requests.peek(1):
        name, settings, stated, entry = pickle.load(requests)
        verifier, (reading, writing) = task(name, settings), os.pipe()
        if (child := os.fork()) == 0:
            for descriptor in (requests.fileno(), replies.fileno(), reading):
                os.close(descriptor)
            _score(verifier, stated, entry, writing)
        os.close(writing)
        os.waitpid(child, 0)
        _end_other_processes()
        print(json.dumps(os.read(reading, LONGEST_REPLY).decode(errors="replace")), file=replies, flush=True)
        os.close(reading)


def _score(verifier: Any, stated: str, entry: dict[str, Any], pipe: int) -> NoReturn:
    try:
        os.setsid()  # or a signal to its group would reach processes outside
        os.write(pipe, repr(float(verifier.score_answer(stated, entry))).encode())
    except BaseException as error:
        os.write(pipe, ascii(error).encode()[:LONGEST_REPLY])
    finally:
        os._exit(0)


def _end_other_processes() -> None:
    """Nothing that one answer has started may meet the next. As process 1, this one sees only the sandbox's."""
    assert os.getpid() == 1
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
