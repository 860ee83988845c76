import functools
import gc
import logging
from importlib.util import find_spec
from unittest import mock

import pytest

from grpo.cluster.actors import Actor
from grpo.cluster.runtime import local_ray
from tests.support.tiny import save_model

if find_spec("hypothesis"):  # the GPU tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, made once for each architecture and settings."""

    @functools.cache
    def folder(architecture="qwen3", **settings):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, **settings)

    return folder


@pytest.fixture
def notes():
    """The notes and warnings that are logged during the test, as a list of texts."""
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("grpo").addHandler(handler)
    yield texts
    logging.getLogger("grpo").removeHandler(handler)


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for a module's runs, in place of one for each."""
    with local_ray():
        yield


@pytest.fixture(scope="module")
def warm_processes(shared_ray):
    """A module's runs build their learners and engines anew, but in processes that have done their imports."""
    handles, start = {}, Actor._start_process

    def reuse(actor):
        if actor.name not in handles:
            handles[actor.name] = start(actor)
        else:
            handles[actor.name].log_to.remote(actor.log, actor.home.profile, "is used again")
        return handles[actor.name]

    def empty(actor):  # vLLM's end tears down state that the next engine would already be using
        for build in (object, gc.collect):
            actor.call("__init__", build)

    with mock.patch.object(Actor, "_start_process", reuse), mock.patch.object(Actor, "stop", empty):
        yield
