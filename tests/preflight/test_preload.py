"""If the fork server's imports failed, runs would still work, only slowly. So that is tested by itself."""

import subprocess
import sys

import pytest

from grpo.cluster.actors import actor_environment
from grpo.config.loading import load_config
from grpo.preflight import preload
from tests.support.runs import needs_vllm, plan_for, tiny_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.slow
@needs_vllm
def test_the_server_imports_vllm_and_not_ray():
    code = f"import sys, {preload.__name__} as p; p.import_libraries('auto'); print(*sys.modules); import ray, scipy"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"grpo.learner.learner", *preload.VLLM_MODULES} <= set(modules)
    assert "ray" not in modules


def test_the_guessed_threads_are_those_of_the_plan(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(preload, "is_connected", lambda: False)
    monkeypatch.setattr(preload, "fork_server", lambda environment, *_: environment)
    config = tiny_config(tiny(), tmp_path)
    if (placement := plan_for(config).placement).device != "cpu":
        pytest.skip("a run on a GPU has no fork server")
    assert preload.preloading(load_config(config)) == actor_environment(placement.worker)
