"""Starting and joining Ray, placement groups, and actors with deadlines. It knows nothing of RL."""
