"""The cost of carrying a large step from the engines to the loss: `python -m benchmarks.large_batch [--help]`.

The engines' output is made up, and the model's passes are left out. All between them is the trainer's own code, in
real Ray. It reads memory from /proc, so it needs Linux. docs/performance.md has the results.
"""

import argparse
import contextlib
import ctypes
import os
import random
import string
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import psutil
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo.cluster.actors import Actor, ActorOptions, gather
from grpo.cluster.placement import Resources
from grpo.cluster.runtime import local_ray
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import Source
from grpo.config.rollout import RecoverySettings
from grpo.config.training import LearnerSettings, TrainSettings
from grpo.data.layout import TableLayout
from grpo.data.order import PromptOrder
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.episodes.conversation import Conversations
from grpo.episodes.player import Player
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.packing import Pack
from grpo.learner.policy import Policy
from grpo.objective.loss import PolicyOutputs
from grpo.rollout.batches import BatchSource, compute_advantages
from grpo.rollout.groups import GroupScorer, Sampler
from grpo.rollout.scheduler import Scheduler
from grpo.runs.logs import Logs
from grpo.runs.secrets import Secrets
from grpo.sync.pool import PoolCache, PoolSpec, WorkerPool
from rewards.scorer import Scorer
from rewards.settings import parse_reward
from rollout_workers.engine import ENGINES
from rollout_workers.types import Advanced, EngineSpec, Request, Sampling
from rollout_workers.vllm_sampling import read_group

VOCABULARY = 150_000
GROUP_SIZE = 8
PROMPT_TOKENS = 200
WORKERS = 2
REWARD = parse_reward({"name": "regex", "pattern": "^ ?[a-m]", "compare": False})  # it pays about half of the samples


class MadeUpEngine:
    """Gives random tokens in the lists that vLLM's `flat_logprobs` has, one group at a time."""

    def __init__(self, spec: EngineSpec) -> None:
        rng = random.Random(0)
        self.ids = rng.choices(range(VOCABULARY), k=2 * spec.max_length)
        self.logprobs = [-rng.random() for _ in self.ids]

    def advance(self, requests: Mapping[int, tuple[Request, Sampling]], seconds: None, is_first: bool) -> Advanced:
        return Advanced(
            {n: read_group(self._result(request, how), how, 0) for n, (request, how) in requests.items()}, 0
        )

    def _result(self, request: Request, sampling: Sampling) -> Any:
        length, outputs = sampling.max_new_tokens, []
        for index, start in enumerate(random.Random(request.seed).sample(range(length), sampling.samples)):
            ids, logprobs = self.ids[start : start + length], self.logprobs[start : start + length]
            flat = SimpleNamespace(start_indices=range(length), token_ids=ids, logprobs=logprobs)
            outputs.append(SimpleNamespace(index=index, token_ids=ids, logprobs=flat, finish_reason="length"))
        return SimpleNamespace(outputs=outputs)


class TimedTokenizer(PreTrainedTokenizerFast):
    """Has ASCII tokens of four characters on average, and counts what it decodes."""

    seconds, tokens = 0.0, 0

    @classmethod
    def made_up(cls) -> "TimedTokenizer":
        rng, words = random.Random(0), dict[str, int]()
        while len(words) < VOCABULARY:
            words.setdefault("".join(rng.choices(string.ascii_lowercase + "Ġ", k=4)), len(words))
        core = Tokenizer(models.BPE(words, []))
        core.decoder = decoders.ByteLevel()
        return cls(tokenizer_object=core)

    def decode(self, token_ids: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        text = super().decode(token_ids, *args, **kwargs)
        self.seconds += time.perf_counter() - start
        self.tokens += len(token_ids)
        return text


def leave_out_the_model() -> None:
    """Runs in each rank. The loss and its backward pass are still computed, down to the log-probs."""

    def forward(self: Policy, pack: Pack, width: int, entropy_gradient: bool = False) -> PolicyOutputs:
        logprobs = torch.full((len(pack.members), width), -0.5, requires_grad=torch.is_grad_enabled())
        return PolicyOutputs(logprobs, torch.ones_like(logprobs), torch.zeros_like(logprobs))

    Policy.forward = forward  # type: ignore[method-assign]


def start_learner(stack: contextlib.ExitStack, options: ActorOptions, given: argparse.Namespace) -> LearnerActors:
    learner = LearnerActors(options, [None] * given.ranks)
    stack.callback(learner.stop)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = options.logs / "model"
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=64, **sizes)).save_pretrained(model)
    longest, settings = PROMPT_TOKENS + given.tokens, (algorithm(given), TrainSettings(), LearnerSettings())
    learner.build(LearnerSpec(str(model), "cpu", "float32", 1.0, given.tokens, longest, *settings))
    gather([actor.run(leave_out_the_model) for actor in learner.actors])
    return learner


def algorithm(given: argparse.Namespace) -> AlgorithmSettings:
    return AlgorithmSettings.model_validate({"kl": {"term": given.kl}, "thinning": False})


class Steps:
    """Makes steps as `Trainer.step` does, without the weight sync."""

    def __init__(self, pool: WorkerPool, learner: LearnerActors, scorer: Scorer, settings: AlgorithmSettings) -> None:
        self.pool, self.learner, self.settings, self.tokenizer = pool, learner, settings, TimedTokenizer.made_up()
        self.scorer = GroupScorer(scorer, self.tokenizer, (), 1)
        self.logs = Logs(pool.options.logs, Secrets())
        (self.logs.folder / "samples").mkdir()
        self.seconds = defaultdict[str, float](float)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def step(self, prompts: int, length: int) -> float:
        """Returns the seconds beside the decoding."""
        rng = random.Random(0)
        layout = TableLayout("made up", "row", (), Source(path="made-up"), (REWARD.title,), None, None)
        problems = (Problem(layout, row, "A question.", None, {}) for row in range(prompts))
        data = [Prompt(problem, rng.choices(range(VOCABULARY), k=PROMPT_TOKENS)) for problem in problems]
        order, train = PromptOrder([data], [1.0], 0, False), TrainSettings(prompts_per_step=prompts)
        sampling = Sampling(GROUP_SIZE, length, 1.0)
        scheduler = Scheduler(self.pool, self.pool.replace_all_lost, in_rounds=True, most_episodes=1)
        sampler = Sampler(scheduler, Player(cast(Conversations, None), 0, self.scorer.scorer.costly_fields))
        source = BatchSource(order, sampler, sampling, self.scorer, self.settings, train, None, 0, False, self.timed)
        self.seconds.clear()
        self.tokenizer.seconds, self.tokenizer.tokens = 0.0, 0
        with self.timed("all"):
            batch = source.next(1)
            with self.timed("learn"):
                advantages = compute_advantages(self.settings, batch.for_learner)
                result = self.learner.run(Learner.step, self.learner.share(batch.for_learner), advantages, 1)
            with self.timed("log"):
                self.logs.add_step(1, source.metrics(batch), batch.sample_rows(self.logs.secrets, None))
        assert result.metrics["tokens/unpacked"] == prompts * GROUP_SIZE * (PROMPT_TOKENS + length - 1)
        self.seconds["reward"] -= self.tokenizer.seconds
        return self.seconds.pop("all") - self.tokenizer.seconds


def process_names(actors: Sequence[Actor[Any]]) -> dict[int, str]:
    """This process and all that it has started, by their ids."""
    names = {os.getpid(): "driver"}
    names |= {actor.run(os.getpid).result(): actor.name for actor in actors}
    for child in psutil.Process().children(recursive=True):
        names.setdefault(child.pid, "reward" if "rewards.worker" in " ".join(child.cmdline()) else child.name())
    return names


def return_freed_memory() -> None:
    """Or the step would use that first, and seem to need less."""
    ctypes.CDLL(None).malloc_trim(0)


def memory(pid: int, field: str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def measure(steps: Steps, prompts: int, length: int) -> None:
    steps.step(1, GROUP_SIZE)  # a process's first step imports and starts things
    actors: list[Actor[Any]] = [*steps.pool.workers, *steps.learner.actors]
    gather([actor.run(return_freed_memory) for actor in actors])
    return_freed_memory()
    names, tokens = process_names(actors), prompts * GROUP_SIZE * length
    for pid in names:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the kernel's record of the peak
    before = {pid: (memory(pid, "VmRSS"), memory(pid, "RssShmem")) for pid in names}
    seconds = steps.step(prompts, length)
    print(f"{prompts * GROUP_SIZE:,} samples of {length:,} tokens: {seconds:.2f} s beside the decoding")
    print("  " + ", ".join(f"{name} {spent:.2f} s" for name, spent in steps.seconds.items()))
    print(f"  decoding {steps.tokenizer.seconds:.2f} s, {steps.tokenizer.tokens / tokens:.2f} times for each token")
    print("The rise of the peak resident memory, in bytes a token, and the object store's pages among them:")
    for pid, (resident, shared) in before.items():
        peak, store = (memory(pid, "VmHWM") - resident) / tokens, (memory(pid, "RssShmem") - shared) / tokens
        if peak >= 0.05:
            print(f"  {names[pid]:12} {peak:6.1f} {store:6.1f}")
    for fewer, shorter in ((prompts, length // 10), (max(round(prompts / 10), 1), length)):
        small, factor = steps.step(fewer, shorter), prompts * length / (fewer * shorter)
        growth = f"{factor:.1f} times the tokens take {seconds / small:.1f} times as long"
        print(f"{fewer * GROUP_SIZE:,} samples of {shorter:,} tokens: {small:.2f} s, so {growth}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--samples", type=int, default=1024, help=f"in the step, in groups of {GROUP_SIZE}")
    parser.add_argument("--tokens", type=int, default=16384, help="in each sample")
    parser.add_argument("--ranks", type=int, default=2, help="of the learner")
    parser.add_argument("--kl", default="k3-as-loss", help="algorithm.kl.term")
    given = parser.parse_args()
    ENGINES["made-up"] = MadeUpEngine  # type: ignore[assignment]
    prompts = given.samples // GROUP_SIZE
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scorer = stack.enter_context(Scorer([REWARD]))
        stack.enter_context(local_ray(prompts * Sampling(GROUP_SIZE, given.tokens, 1.0).bytes_per_group))
        options = ActorOptions(Resources(threads=1), folder, RecoverySettings())
        spec = PoolSpec("made-up", EngineSpec("", "float32", "cpu", given.tokens, 1), WORKERS, options.resources)
        pool = stack.enter_context(PoolCache().open(spec, options))
        learner = start_learner(stack, options, given)
        pool.wait_until_started()
        measure(Steps(pool, learner, scorer, algorithm(given)), prompts, given.tokens)


if __name__ == "__main__":
    main()
