"""Finds the run's machines, and the engine that their software allows."""

import os
import shutil
import sys
from itertools import takewhile

import torch

from grpo.cluster.placement import Machine, cluster_machines, free_gpus, this_machine
from grpo.cluster.runtime import cluster_address, joined_cluster
from grpo.config.rollout import refuse_unknown
from grpo.config.schema import Config
from grpo.errors import InputError, logger
from grpo.preflight import toolchain
from grpo.preflight.placement import Placement
from rollout_workers.engine import vllm_device, vllm_installed


def torch_cuda() -> int | None:
    """The major version of CUDA that torch is built for."""
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def find_machines(config: Config) -> tuple[list[Machine], int]:
    """Also returns how many of their GPUs a run takes by default: a cluster's free ones, or those like the first."""
    if cluster_address(config.cluster):
        with joined_cluster(config.cluster):
            return cluster_machines(config.recovery.placement_timeout), max(1, free_gpus())
    if (cuda := torch_cuda()) and toolchain.has_visible_gpu():  # first, as torch would fail at an old driver
        _refuse(toolchain.check_driver(cuda))
    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    return [this_machine()], len(list(takewhile(lambda name: name == names[0], names)))  # a last may drive a screen


def choose_engine(config: Config, placement: Placement, training: bool, hypothetical: bool) -> str:
    """Refuses the settings that this engine lacks, and a machine on which it would fail only as it starts."""
    wanted = config.rollout.engine
    engine = "none"
    if placement.workers:
        engine = "vllm" if hypothetical and wanted != "transformers" else _installed_engine(wanted, placement.device)
        _check_engine_args(config, engine, hypothetical)
    if training and config.rollout.in_flight and engine != "vllm":
        raise InputError(
            "rollout.in_flight needs vLLM, and this run samples with transformers, which draws one group at a time. "
            "Remove it: max_staleness alone still overlaps sampling with learning."
        )
    if not (hypothetical or placement.is_cluster):
        if placement.device == "cuda" and engine == "vllm":
            _refuse(toolchain.check_compiler(), toolchain.check_headers())
        if config.learner.compile:
            _refuse(check_cxx_compiler())
    return engine


def check_cxx_compiler() -> toolchain.Finding:
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as torch chooses it
    if path := shutil.which(name):
        return toolchain.Finding("C++ compiler", path)
    found = f"learner.compile needs a C++ compiler, and {name} was not found."
    return toolchain.Finding("C++ compiler", found, "Install it, or set CXX.")


def why_no_vllm(device: str) -> str | None:
    if not vllm_installed():
        return "vLLM is not installed"
    if vllm_device() != device:
        return f"the installed vLLM is built for {vllm_device()} and this run is on {device}"
    return None


def _refuse(*findings: toolchain.Finding) -> None:
    if faults := toolchain.describe_faults(*findings):
        raise InputError(faults)


def _installed_engine(wanted: str, device: str) -> str:
    if wanted == "transformers":
        return wanted
    if not (reason := why_no_vllm(device)):
        return "vllm"
    fix = "docs/install.md says how to get the right build"
    if wanted == "vllm":
        raise InputError(f"rollout.engine is vllm, but {reason}. {fix}; or set rollout.engine=transformers.")
    logger.warning(f"{reason}, so transformers draws the samples, more slowly. {fix}.")
    return "transformers"


def _check_engine_args(config: Config, engine: str, hypothetical: bool) -> None:
    if not config.rollout.engine_args or (hypothetical and not vllm_installed()):
        return
    if engine != "vllm":
        raise InputError("rollout.engine_args are for vLLM, and this run samples with transformers. Remove them.")
    try:
        refuse_unknown(config.rollout.engine_args)
    except ValueError as error:
        raise InputError(f"{error}.") from error
