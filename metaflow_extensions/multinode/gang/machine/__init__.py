"""What a machine has, and how its ranks share it."""
