"""Conversations with real chat templates, on a tokenizer that can write any text."""

import importlib.util
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.config.data import DataSettings
from grpo.data.layout import TableLayout
from grpo.data.problems import read_problem
from grpo.data.prompts import PromptEncoder
from grpo.episodes.conversation import Conversations
from tests.support.tiny import make_model

END_OF_TURN = "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def schema(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


ADD = schema("add", "Adds two numbers.", a="integer", b="integer")


def user(text):
    return {"role": "user", "content": text}


def tool(text):
    return {"role": "tool", "name": "add", "content": text}


def real_template(name):
    """One of the models' templates that TRL ships. TRL is not imported, as that is slow."""
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("the real chat templates come with trl")
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template=CHATML):
    """It has one merge, "th". As in Qwen's, the tags for thinking and calls are added tokens that are not special."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("t", "h")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    special = {"bos_token": "<s>", "eos_token": END_OF_TURN, "extra_special_tokens": ["<|im_start|>"]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def byte_model(folder):
    """It can write any text, and its turns end with <|im_end|>."""
    tokenizer = byte_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    make_model("qwen3", **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def encoder_for(tokenizer, tools=(), tool_format="auto", prompt="hi", **settings):
    """An encoder and a problem. With `tools=None`, the source has no environment."""
    data = DataSettings(train="x", **settings)
    encoder, layout = (
        PromptEncoder(data, tokenizer),
        TableLayout("file", "row", (), data.sources(False)[0], (), ("prompt",), None),
    )
    if tools is not None:
        encoder.use_tools(data.sources(False)[0], list(tools), tool_format)
        Conversations(encoder).dialect(read_problem(layout, (1, {"prompt": prompt})))  # as a plan does
    return encoder, read_problem(layout, (1, {"prompt": prompt}))


def start(tokenizer, tools=(), stops=None, **settings):
    encoder, problem = encoder_for(tokenizer, tools, **settings)
    return Conversations(encoder).start(problem, encoder.messages(problem), stops or [tokenizer.eos_token_id])
