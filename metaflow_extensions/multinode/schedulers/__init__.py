"""Gets machines for a gang, and watches it."""
