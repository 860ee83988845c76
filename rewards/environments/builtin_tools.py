"""The tools `calculator` and `python`. Their docstrings are what the model reads about them."""

import ast
import math
import operator
import random
import re
import time
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from rewards.builtin.sandbox import Sandbox

MAX_BITS = 10_000  # of a number, which keeps each operation fast and its result printable
DIGITS = 12  # of a result that is not whole
_SIGNS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**", "$": ""})
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": math.sqrt, "abs": abs}

# This runs in the sandbox, which discards stderr. It shows the value of a last expression, as a notebook does.
_RUNNER = """
import ast, random, sys, traceback
sys.stdout.reconfigure(line_buffering=True)
sys.stderr = sys.stdout
random.seed({seed})
try:
    body, scope = ast.parse({code!r}, "<code>").body, dict(__name__="__main__")
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "<code>", "exec"), scope)
    if last:
        exec(compile(ast.Interactive(last), "<code>", "single"), scope)
except Exception as error:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename == "<code>"]
    sys.exit("".join(report.format()).rstrip())
"""


class ToolError(Exception):
    """A call has failed, and the message is all that the model is to read."""


def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: Numbers with + - * / ** and parentheses, such as (12 + 3) * 4.
    """
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", str(expression).translate(_SIGNS)).strip().removesuffix("=")
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):  # the parser raises the last for deep nesting
        raise ToolError("Error: that is not an arithmetic expression.") from None
    except ZeroDivisionError:
        raise ToolError("Error: division by zero.") from None
    except OverflowError:
        raise ToolError("Error: a number is too large.") from None
    except (ValueError, TypeError):
        raise ToolError("Error: the result is not a real number.") from None
    if value.denominator == 1:
        return str(value.numerator)
    context = Context(prec=max(DIGITS, len(str(abs(int(value)))) + 6))
    return f"{context.divide(Decimal(value.numerator), Decimal(value.denominator)).normalize(context):f}"


def _evaluate(node: ast.expr) -> Fraction:
    """With fractions, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(sign, ast.Pow) and (_bits(first) - 1) * abs(second) > MAX_BITS:
                raise OverflowError
            value = _OPERATORS[type(sign)](first, second)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](_evaluate(argument))
        case _:
            raise SyntaxError
    exact = Fraction(Decimal(repr(value)) if isinstance(value, float) else value)
    if _bits(exact) > MAX_BITS:
        raise OverflowError
    return exact


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def python_tool(timeout: float, memory: int) -> Callable[[str], str]:
    """The tool, for an environment with these limits. A program's time ends well before the call's."""
    time_limit = timeout / 3
    limits = {"memory_limit_mib": max(64, memory // 2**20), "process_limit": 8, "output_limit_mib": 8}
    sandbox = Sandbox({"time_limit": time_limit, **limits})

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Only the standard library is there, and nothing is kept between calls.

        Args:
            code: The program.
        """  # noqa: E501
        started = time.monotonic()
        passed, output = sandbox.run({"program": _RUNNER.format(seed=random.getrandbits(32), code=str(code))})
        if passed:
            return output.rstrip() or "The program printed nothing."
        if time.monotonic() - started >= time_limit:
            raise ToolError(f"Error: the program was stopped after {time_limit:.3g} seconds.\n{output}".rstrip())
        raise ToolError(output.rstrip() or "Error: the program ended abnormally.")

    return python
