"""Users' tools and environments, the built-in tools, and the processes that isolate each episode."""
