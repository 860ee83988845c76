"""Users' tools and environments, the built-in tools, and the processes that isolate each episode.

Start at `pool`, which runs in the driver. Its first process runs `worker`, which loads the user's code and is forked
once for each episode. There, `tools` answers the policy's tool calls, and one of the `forms` calls the environment.
"""
