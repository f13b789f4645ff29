"""Starts processes by forking, and sees that none outlives its parent."""
