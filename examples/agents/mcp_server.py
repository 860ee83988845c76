"""An MCP server with one tool. It speaks over stdio, or over HTTP if it is given a port."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("products", log_level="WARNING")


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
