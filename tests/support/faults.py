"""Real vLLM engines with one thing wrong in their weight sync, or that signal their own process."""

import os
import sys

import ray.cloudpickle

from rollout_workers.vllm_engine import VllmEngine

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import the tests


def faulty_engine(fault, from_version=-1):
    """The self-test's first sync is version -1, and the sync after step n is version n."""

    class Faulty(VllmEngine):
        broken = False

        def load_weights(self, weights, version):
            self.broken = version >= from_version
            if self.broken and fault == "head":
                del weights["lm_head.weight"]
            if self.broken and fault == "nothing loaded":
                self.version = version
            elif not (self.broken and fault == "missed"):
                super().load_weights(weights, version)

        def reset_cache(self):
            if not (self.broken and fault == "cache"):
                super().reset_cache()

    return Faulty


def mortal_engine(folder, faults):
    """`faults` maps a version of the weights to the work that is then cut off half-way, once, and the signal."""

    def strike(work, version):
        if faults.get(version, [None])[0] == work and not os.path.exists(mark := f"{folder}/struck-{version}"):
            open(mark, "w").close()
            os.kill(os.getpid(), faults[version][1])

    class Mortal(VllmEngine):
        def __init__(self, spec):
            super().__init__(spec)
            step, rpc = self.llm.llm_engine.step, self.llm.collective_rpc

            def halfway(weights):
                for number, item in enumerate(weights):
                    if number == 9:
                        strike("receive", self.coming)
                    yield item

            self.llm.llm_engine.step = lambda: (step(), strike("generate", self.version))[0]
            self.llm.collective_rpc = lambda name, kwargs: rpc(
                name, kwargs={"weights_iterator": halfway(kwargs["weights_iterator"])}
            )

        def load_weights(self, weights, version):
            self.coming = version
            super().load_weights(weights, version)

    return Mortal
