"""A tiny random model that takes turns, because some of its tokens are whole tool calls or end a turn."""

import shutil
from itertools import cycle

from tests.support.runs import write_jsonl
from tests.support.tiny import TOKENS, make_tokenizer

STOP_TOKENS = list("fgjkqvxz")
# Like DeepSeek-R1's, it drops the thinking of earlier turns.
FORGETFUL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GAME = '''
import random

class Digits:
    """Pays for each digit, and asks for three turns."""

    def reset(self, tag):
        self.turns = 0
        return f"game {tag}"

    def step(self, action):
        self.turns += 1
        return f"now {random.randrange(100)} after {len(action)}", sum(map(str.isdigit, action)) / 6, self.turns == 3
'''


def player(tiny, folder, *phrases):
    """The model's nine rarest tokens stand for these phrases, each time with other spaces after them."""
    model = shutil.copytree(tiny(max_position_embeddings=2048), folder / "player")
    spelled = {old: f"{new}{' ' * n}" for n, (old, new) in enumerate(zip("[]!#$%&W~", cycle(phrases)))}
    make_tokenizer(tokens=[spelled.get(token, token) for token in TOKENS]).save_pretrained(model)
    return model


def game_config(model, folder):
    (folder / "game.py").write_text(GAME)
    rows = [{"prompt": f"write digits, and nothing else. this is problem {i}.", "tag": i} for i in range(8)]
    return {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {
            "train": str(write_jsonl(folder / "train.jsonl", rows[:6])),
            "eval": str(write_jsonl(folder / "eval.jsonl", rows[6:])),
        },
        "environment": {"factory": f"{folder}/game.py:Digits", "max_turns": 4, "max_observation_tokens": 24},
        "rollout": {"group_size": 4, "max_new_tokens": 12, "stop_tokens": STOP_TOKENS},
        "train": {"steps": 3, "prompts_per_step": 3, "learning_rate": 3e-3},
        "eval": {"samples": 4},
        "output_dir": str(folder / "run"),
    }
