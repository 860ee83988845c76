"""Users' tools and environments, the built-in tools, and the processes that isolate each episode.

Start at `pool`, which runs in the driver. Each episode has a process, in which
`episode` runs. There, `tools` answers the policy's tool calls, and one of the `forms` calls the environment.
"""
