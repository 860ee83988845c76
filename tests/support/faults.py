"""Real vLLM engines with one thing wrong in their weight sync, or that signal their own process."""

import copy
import itertools
import math
import os
import sys
import time

import ray.cloudpickle

from rollout_workers.vllm_engine import VllmEngine

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import the tests


def without(bucket, omitted=("lm_head.weight",)):
    kept = [place for place, name in enumerate(bucket.names) if name not in omitted]
    return type(bucket)(*([column[place] for place in kept] for column in vars(bucket).values()))


def faulty_engine(fault, from_version=-1):
    """The self-test's first sync is version -1, and the sync after step n is version n."""

    class Faulty(VllmEngine):
        broken = False

        def begin_weights(self):
            self.buckets = []  # kept back, as the version comes last

        def receive_weights(self, bucket):
            self.buckets.append(copy.deepcopy(bucket))

        def finish_weights(self, version):
            self.broken = version >= from_version
            if self.broken and fault == "nothing loaded":
                self.version = version
            elif not (self.broken and fault == "missed"):
                super().begin_weights()
                for bucket in self.buckets:
                    super().receive_weights(without(bucket) if self.broken and fault == "head" else bucket)
                super().finish_weights(version)

        def reset_cache(self):
            if not (self.broken and fault == "cache"):
                super().reset_cache()

    return Faulty


class OmittingEngine(VllmEngine):
    """Leaves tensors out of the self-test's two syncs."""

    omitted = ()

    def omit(self, names):
        """Returns the names of the tensors in the last sync."""
        self.omitted = names
        # A tensor that came in part holds anything, and may have left NaN in the cache for the next case.
        self.llm.collective_rpc(lambda worker: [cache.data.zero_() is None for cache in worker.model_runner.kv_caches])
        return getattr(self, "seen", [])

    def begin_weights(self):
        self.seen = []
        super().begin_weights()

    def receive_weights(self, bucket):
        self.seen += bucket.names
        super().receive_weights(without(bucket, self.omitted))


class ScoringEngine(VllmEngine):
    def score(self, sequences):
        """vLLM's own log-probs of given tokens, from the second on."""
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": tokens} for tokens in sequences]
        results = self.llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
        return [
            [entries[token].logprob for token, entries in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
            for tokens, result in zip(sequences, results, strict=True)
        ]

    def weight(self, name):
        return self.llm.apply_model(lambda model: model.get_parameter(name).tolist())[0]


class SlowEngine(VllmEngine):
    """Each of its steps takes `pause` seconds more. From step `stuck_after` on it spins, and draws nothing."""

    def slow_down(self, pause, stuck_after=math.inf):
        step, count = self.llm.llm_engine.step, itertools.count()
        self.llm.llm_engine.step = lambda: (time.sleep(pause), step() if next(count) < stuck_after else [])[1]


class NanEngine(VllmEngine):
    """From the first update on, it reports NaN for every log-prob."""

    def advance(self, *arguments):
        result = super().advance(*arguments)
        for sample in (sample for group in result.ended.values() for sample in group if self.version > 0):
            sample.logprobs = sample.logprobs * math.nan
        return result


def mortal_engine(folder, faults):
    """`faults` maps a version of the weights to the work that is then cut off half-way, once, and the signal."""

    def strike(work, version):
        if faults.get(version, [None])[0] == work and not os.path.exists(mark := f"{folder}/struck-{version}"):
            open(mark, "w").close()
            os.kill(os.getpid(), faults[version][1])

    class Mortal(VllmEngine):
        def _step(self):
            results = super()._step()
            if self.advancing:  # so it is drawing for the scheduler, and not the probe
                strike("draw", self.version)
            return results

        def receive_weights(self, bucket):
            super().receive_weights(bucket)
            strike("receive", self.version + 1)

    return Mortal
