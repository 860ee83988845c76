# mypy: disable-error-code="import-not-found"
"""The two kinds of tool that verl takes. This file runs here whether or not verl is installed."""

from typing import Any

from transformers.utils import get_json_schema
from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse


@function_tool("times")
def multiply(a: int, b: int) -> dict[str, int]:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return {"product": a * b}


def check(product: int, a: int, b: int) -> None:
    """Says whether a product is right.

    Args:
        product: Your result.
        a: The first factor.
        b: The second factor.
    """


class CheckAnswer(BaseTool):
    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema:
        return OpenAIFunctionToolSchema.model_validate(get_json_schema(check))

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        is_right = parameters["product"] == parameters["a"] * parameters["b"]
        return ToolResponse(text="right" if is_right else "wrong"), 0.0 if is_right else -0.1, {}
