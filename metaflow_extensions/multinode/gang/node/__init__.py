"""A node's supervisor, and its links to its ranks."""
