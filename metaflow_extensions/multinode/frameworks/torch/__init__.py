"""PyTorch, and what is built on it."""
