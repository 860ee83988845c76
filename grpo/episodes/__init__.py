"""What a rollout is, and what asks for its turns."""
