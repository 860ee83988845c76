"""The recipe `calculator` as an agent. Its tool is described as the built-in one is, so the prompts are the same."""

import ast
import json
import operator
from fractions import Fraction
from typing import Any

from openai import OpenAI

client: Any = OpenAI()
EXPRESSION = {"type": "string", "description": "Numbers with + - * / ** and parentheses, such as (12 + 3) * 4."}
PARAMETERS = {"type": "object", "properties": {"expression": EXPRESSION}, "required": ["expression"]}
FUNCTION = {"name": "calculator", "description": "Evaluates an arithmetic expression.", "parameters": PARAMETERS}
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value_of(node: Any) -> Fraction:
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
    return Fraction(str(ast.literal_eval(node)))


def calculate(arguments: str) -> str:
    try:
        expression = json.loads(arguments)["expression"].replace(",", "").strip().removesuffix("=")
        value = value_of(ast.parse(expression, mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"
    except (ArithmeticError, LookupError, SyntaxError, ValueError, AttributeError):
        return "Error: that is no arithmetic expression."


def solve(messages: list[Any]) -> None:
    """The rewards read the last turn. A third call would pass environment.max_turns, which ends the episode."""
    while True:
        tools = [{"type": "function", "function": FUNCTION}]
        reply = client.chat.completions.create(model="policy", messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": calculate(call.function.arguments)})
