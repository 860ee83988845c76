"""Orders the GPU tests, and writes each result to a file as it comes, so that a run which is cut off loses nothing."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
RESULTS = Path(os.environ.get("GRPO_GPU_RESULTS", HERE.parents[1] / "runs" / "gpu-tests.jsonl"))
ORDER = ("test_gpu_runs.py", "test_gpu_engine.py", "test_gpu_learner.py")  # the most telling first


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    places = [place for place, item in enumerate(items) if item.path.parent == HERE]
    ordered = sorted((items[place] for place in places), key=lambda item: ORDER.index(item.path.name))
    for place, item in zip(places, ordered, strict=True):
        items[place] = item
        if item.get_closest_marker("slow") and config.getoption("markexpr") != "slow":
            item.add_marker(pytest.mark.skip(reason="it compiles for long: add -m slow"))
        elif not torch.cuda.is_available():
            is_rehearsed = config.getoption("--rehearse") and not item.get_closest_marker("needs_cuda")
            item.add_marker(pytest.mark.slow if is_rehearsed else pytest.mark.skip(reason="needs a GPU"))


def pytest_runtest_logreport(report):
    """A test that has only a line with `started` is the one that hung."""
    if (report.when == "teardown" and report.passed) or (report.skipped and not torch.cuda.is_available()):
        return
    outcome = "started" if report.when == "setup" and report.passed else report.outcome
    row = {
        "at": time.strftime("%F %T"),
        "test": report.nodeid,
        "outcome": outcome,
        "seconds": round(report.duration, 1),
    }
    row |= {"device": "cuda" if torch.cuda.is_available() else "cpu", **dict(report.user_properties)}
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    with RESULTS.open("a") as file:
        print(json.dumps(row | ({"error": report.longreprtext[-6000:]} if report.longrepr else {})), file=file)
