"""A node's output: shown live, and stored under its task."""
