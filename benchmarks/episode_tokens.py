"""The learner's tokens over the distinct ones, for 8-turn episodes: `python -m benchmarks.episode_tokens`.

The episodes are made up. A tiny model learns from them on the CPU, and a hook counts the tokens that it reads, so the
figures do not depend on the machine. The target is a ratio of at most 1.1.
"""

import itertools
import random
import tempfile
from dataclasses import dataclass

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.packing import EPISODE_BUDGET
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory, Turn
from rollout_workers.types import Sample

VOCABULARY, PROMPTS, GROUP_SIZE, TURNS = 256, 8, 8, 8


@dataclass(frozen=True)
class Lengths:
    """In tokens. All but the first are means, and each text has from half to one and a half times as many."""

    system: int  # with the tools' schemas and any examples. It is the same for all prompts.
    question: int
    thought: int
    call: int
    observation: int


TASKS = {
    "short turns": Lengths(200, 50, 20, 15, 15),
    "long turns": Lengths(300, 100, 200, 100, 100),
    "short turns, long prompt": Lengths(1000, 50, 20, 15, 15),
}


def make_episodes(lengths: Lengths, drops_thoughts: bool) -> list[list[Turn]]:
    rng = random.Random(0)

    def text(mean: int) -> list[int]:
        return rng.choices(range(VOCABULARY), k=rng.randint(mean // 2, mean * 3 // 2))

    def play(context: list[int]) -> list[Turn]:
        turns = []
        for _ in range(TURNS):
            thought, call = text(lengths.thought), text(lengths.call)
            sample = Sample(thought + call, np.zeros(len(thought + call)), "stop", 0)
            turns.append(Turn(np.array(context, np.int32), sample))
            context = context + ([] if drops_thoughts else thought) + call + text(lengths.observation)
        return turns

    system = rng.choices(range(VOCABULARY), k=lengths.system)
    prompts = [system + text(lengths.question) for _ in range(PROMPTS)]
    return [play(prompt) for prompt in prompts for _ in range(GROUP_SIZE)]


def distinct_tokens(turns: list[Turn]) -> int:
    """The nodes of a trie of what the model must read, in the whole batch. A turn's last token predicts nothing."""
    trie: dict[tuple[int, int], int] = {}
    for turn in turns:
        node = 0
        for token in turn.context.tolist() + turn.sample.token_ids[:-1].tolist():
            node = trie.setdefault((node, token), len(trie) + 1)
    return len(trie)


def computed_tokens(model: str, episodes: list[list[Turn]], settings: LearnerSettings) -> int:
    """In one step. There is no KL term, so no reference reads the same trees again."""
    turns = [turn for episode in episodes for turn in episode]
    max_new_tokens = max(len(turn.sample.token_ids) for turn in turns)
    max_length = max(len(turn.context) for turn in turns) + max_new_tokens
    algorithm = AlgorithmSettings.model_validate({"kl": {"term": "none"}})
    spec = LearnerSpec(model, "cpu", "float32", 1.0, max_new_tokens, max_length, algorithm, TrainSettings(), settings)
    learner, read = Learner(spec), []
    learner.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    rows, rewards = tuple(map(Trajectory.from_turns, episodes)), tuple(range(GROUP_SIZE))
    groups = [TrainingGroup(rows[first : first + GROUP_SIZE], rewards) for first in range(0, len(rows), GROUP_SIZE)]
    learner.step(groups, compute_advantages(algorithm, groups), 1)
    return sum(read)


def main() -> None:
    defaults = LearnerSettings(), LearnerSettings(micro_batch_tokens=EPISODE_BUDGET["cuda"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **sizes)
    print("| episodes | forks | distinct tokens | a pass for each turn | a CPU's budget | a GPU's budget |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as model:
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
        for (name, lengths), forks in itertools.product(TASKS.items(), (False, True)):
            episodes = make_episodes(lengths, drops_thoughts=forks)
            turns = [turn for episode in episodes for turn in episode]
            distinct = distinct_tokens(turns)
            counts = [sum(len(turn.context) + len(turn.sample.token_ids) - 1 for turn in turns)]
            counts += [computed_tokens(model, episodes, settings) for settings in defaults]
            ratios = " | ".join(f"{count / distinct:.3f}" for count in counts)
            print(f"| {name} | {'yes' if forks else 'no'} | {distinct:,} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
