"""Gangs on Slurm. One gang is one job, which is queued again when Slurm takes its machines back."""
