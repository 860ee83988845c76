"""What the clients of MCP and OpenEnv have in common."""

import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from rewards.environments.builtin_tools import ToolError
from rewards.environments.tools import Tool
from rewards.image_marks import marked


class RemoteTool(Tool):
    """A tool that a server has listed."""

    def __init__(self, name: str, description: str | None, parameters: dict[str, Any]) -> None:
        parameters = {"type": "object", "properties": {}} | parameters  # chat templates count on both
        self.name, self._about = name, {"description": description or "", "parameters": parameters}

    def schema(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, **self._about}}


def result_text(result: dict[str, Any]) -> str:
    """The text of an MCP tool's result, with fields spelled as in Python. A tool's error is raised."""
    text = "\n".join(map(_block_text, result.get("content") or []))
    if not text and result.get("structured_content") is not None:
        text = json.dumps(result["structured_content"], ensure_ascii=False)
    if result.get("is_error"):
        raise ToolError(text if text.startswith("Error") else f"Error: {text}")
    return text


def _block_text(block: dict[str, Any]) -> str:
    if isinstance(text := block.get("resource", block).get("text"), str):
        return text
    if block.get("type") == "resource_link":
        return f"[link: {block.get('uri')}]"
    if block.get("type") == "image":
        return marked(block.get("data"))
    return f"[{block.get('type')} left out: only text and images can be shown]"


def address(url: str) -> str:
    """The host and port, for messages. Any other part of a URL may hold a key."""
    return urlsplit(url).netloc.rpartition("@")[2]


def is_loopback(url: str) -> bool:
    """A proxy cannot reach such a server, and libraries use one unless NO_PROXY says otherwise."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"
