"""Environments in their real processes, played with made-up turns."""

import contextlib
from dataclasses import replace

from rewards.environments.pool import Environment
from rewards.environments.records import Action, Start, ToolCall
from rewards.environments.settings import EnvironmentSettings


def make_environment(**settings):
    return contextlib.closing(Environment(EnvironmentSettings(**settings), "environment", str))


def problem(**fields):
    return replace(Start([user("the prompt")], "the prompt", "42", {}, group_seed=1, seed=2), **fields)


def user(text):
    return {"role": "user", "content": text}


def calling(name, /, **arguments):
    return Action("", [ToolCall(name, arguments)])


def said(reply):
    (message,) = reply.messages
    return message["content"]
