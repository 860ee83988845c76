"""All that is decided, estimated or refused before any weights are loaded."""
