import collections
import contextlib
import functools
import gc
import logging
import os
from importlib.util import find_spec

import pytest

# Fixtures import what they need themselves, so the process that only hands out tests starts without torch.

if find_spec("hypothesis"):  # the GPU tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--last-skipped", action="store_true", help="run only the tests that the last run skipped")
    parser.addoption("--rehearse", action="store_true", help="without a GPU, run tests/gpu on the CPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--last-skipped"):
        skipped = set(config.cache.get("grpo/skipped", []))
        items[:] = [item for item in items if item.nodeid in skipped]


def pytest_terminal_summary(terminalreporter, config):
    config.cache.set("grpo/skipped", [report.nodeid for report in terminalreporter.stats.get("skipped", [])])


def pytest_collection_finish():
    """The tests have imported torch and transformers by now. No later garbage collection needs to walk through them."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, made once for each architecture and settings."""
    from tests.support.tiny import save_model

    @functools.cache
    def folder(architecture="qwen3", **settings):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, **settings)

    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The same for a model that reads images."""
    from tests.support.seeing import save_model

    return functools.cache(lambda family, **settings: save_model(tmp_path_factory.mktemp(family), family, **settings))


@pytest.fixture
def notes():
    """The notes and warnings that are logged during the test, as a list of texts."""
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("grpo").addHandler(handler)
    yield texts
    logging.getLogger("grpo").removeHandler(handler)


@pytest.fixture(scope="session")
def cli():
    """Runs a command that must succeed. It runs in this process, which has imported torch already."""
    from typer.testing import CliRunner

    from grpo.cli import app

    def run(*arguments, cwd):
        with contextlib.chdir(cwd):
            done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray for all runs in this process, in place of one for each.

    Its actors must not inherit what earlier tests left in the environment. Importing TRL, for one, silences vLLM.
    """
    from grpo.cluster.runtime import local_ray
    from tests.support.runs import USERS_ENVIRONMENT

    os.environ.clear()
    os.environ.update(USERS_ENVIRONMENT)
    with local_ray():
        yield


@pytest.fixture(scope="session")
def idle_processes(shared_ray):
    """Actor processes that have done their imports and hold no object, by their role and their number of threads."""
    return collections.defaultdict(list)


@pytest.fixture(scope="module")
def warm_processes(idle_processes):
    """Runs build their learners and engines anew, but in the processes of earlier runs. That saves the imports."""
    import ray

    from grpo.cluster.actors import Actor

    start_process, in_use = Actor._start_process, set()

    def idle_like(actor):
        return idle_processes[actor.name.partition("-")[0], actor.options.resources.threads]

    def is_alive(handle):
        """An engine with tensor parallelism ends its process when it is dropped."""
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(handle.run.remote(os.getpid))
            return True
        return False

    def start(actor, scheduling_strategy):
        in_use.add(actor)
        while idle_like(actor) and not is_alive(idle_like(actor)[-1]):
            idle_like(actor).pop()
        if not idle_like(actor):
            return start_process(actor, scheduling_strategy)
        handle = idle_like(actor).pop()
        handle.run.remote(os.chdir, os.getcwd())
        handle.log_to.remote(actor.log, actor.options.profile, "is used again")
        return handle

    def collect_garbage():
        """It must happen before the next engine starts, as the last one's end tears down state that they share.

        What is left was imported. It stays frozen, or each of vLLM's collections would walk through it all again.
        """
        gc.collect()
        vars(gc).setdefault("real_freeze", gc.freeze)()
        gc.freeze = gc.unfreeze = lambda: None

    def stop(actor):
        if actor in in_use:
            in_use.remove(actor)
            actor.build(object)
            actor.run(collect_garbage)
            idle_like(actor).append(actor._handle)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Actor, "_start_process", start)
        patch.setattr(Actor, "stop", stop)
        yield
