"""The GPU transports on a CPU. vLLM's side of each is the real one; only CUDA's own calls are stood in for."""

import contextlib
import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import ray.cloudpickle
import torch

from grpo.learner import weights
from grpo.learner.learner import Learner
from grpo.preflight import plan
from rollout_workers.types import Phase
from rollout_workers.vllm_engine import VllmEngine

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the actors cannot import the tests
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # for tests/gpu, which a CPU can rehearse


def share_the_cpu(monkeypatch, gib=0):
    """Runs are placed as on GPUs of that size, which both sides share."""
    placements = plan.placements

    def shared(*arguments):
        (placement,) = placements(*arguments)
        machines = [replace(placement.machines[0], gpu_memory=int(gib * 2**30))]
        return [replace(placement, shares_gpus=True, machines=machines)]

    monkeypatch.setattr(plan, "placements", shared)


@contextlib.contextmanager
def scheduling_asynchronously():
    """An engine that is built in the block has a GPU's scheduler, which vLLM turns off on a CPU. Only for an actor."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.outputs import LogprobsTensors

    class Idle:
        """A stream or an event, on a device that is never busy."""

        def __init__(self, *_, **__):
            self.record = self.synchronize = self.wait_stream = lambda *_: None

    def configure(config):
        real(config)
        config.scheduler_config.async_scheduling = True

    torch.cuda.Event, torch.cuda.Stream, torch.cuda.current_stream = Idle, Idle, lambda: None
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    LogprobsTensors.to_cpu_nonblocking = lambda self: self
    real, descriptor = CpuPlatform.check_and_update_config, vars(CpuPlatform)["check_and_update_config"]
    CpuPlatform.check_and_update_config = staticmethod(configure)
    try:
        yield
    finally:
        CpuPlatform.check_and_update_config = descriptor


class GpuLikeEngine(VllmEngine):
    def __init__(self, spec):
        with scheduling_asynchronously():
            super().__init__(spec)
        assert self.llm.llm_engine.engine_core.engine_core.batch_queue is not None
        self.llm.collective_rpc(lambda worker: setattr(worker, "discard", lambda tags: None))  # as it ignores sleep


def bound_like(real, stand_in):
    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return call


def stand_in_for_cuda():
    """For good, so only an actor may call it."""
    from torch.multiprocessing.reductions import rebuild_cuda_tensor
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import ipc_engine

    real = getattr(pynccl.PyNcclCommunicator, "real", pynccl.PyNcclCommunicator)

    def broadcast(self, tensor, src, stream=None):
        """Through the store that the real rendezvous made."""
        assert tensor.is_contiguous()
        received = self.group.broadcast_obj(tensor.clone(), src)
        assert (received.shape, received.dtype) == (tensor.shape, tensor.dtype)
        tensor.copy_(received)

    methods = {
        "__init__": lambda self, group, device: setattr(self, "group", group),
        "broadcast": broadcast,
        "destroy": lambda self: None,
    }
    methods = {name: bound_like(getattr(real, name), method) for name, method in methods.items()}
    pynccl.PyNcclCommunicator = type("Communicator", (), methods | {"real": real})
    rest = [None] * (len(inspect.signature(rebuild_cuda_tensor).parameters) - 1)
    weights.reduce_tensor = lambda tensor: (rebuild_cuda_tensor, (tensor.clone(), *rest))
    ipc_engine.rebuild_cuda_tensor = bound_like(rebuild_cuda_tensor, lambda tensor, *_: tensor)
    torch.Tensor.cpu = lambda tensor: tensor.clone()  # a copy, as from a GPU
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="the-gpu")
    torch.cuda.synchronize = torch.cuda.ipc_collect = torch.cuda.current_stream = lambda: None
    torch.accelerator.synchronize = torch.accelerator.current_device_index = lambda: 0


def recording(journal):
    """An engine and a learner that write what they do into one file."""

    def note(*words):
        with open(journal, "a") as file:
            print(*words, file=file)

    def noted(name, function):
        def call(*args, **kwargs):
            note(name, *(a.name for a in args if isinstance(a, Phase)), *map(str, kwargs.values()))
            return function(*args, **kwargs)

        return call

    class Engine(GpuLikeEngine):
        def __init__(self, spec):
            super().__init__(spec)
            stand_in_for_cuda()
            updates = ("start_weight_update", "update_weights", "finish_weight_update")
            for name in ("sleep", "release_kv_cache_memory", "wake_up", *updates):
                setattr(self.llm, name, noted(name, getattr(self.llm, name)))
            self.generate, self.advance = noted("generate", self.generate), noted("generate", self.advance)

    class Recorded(Learner):
        def __init__(self, *args):
            note("build")
            super().__init__(*args)
            stand_in_for_cuda()
            for name in ("set_phase", "step", "logprobs", "save", "perturb", "restore", "drift"):
                setattr(self, name, noted(name, getattr(self, name)))
            self.sender.pack = noted("bucket", self.sender.pack)

    return Engine, Recorded
