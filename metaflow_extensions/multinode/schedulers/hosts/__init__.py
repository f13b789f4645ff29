"""What schedulers share whose machines have a Python and no container: Slurm, ssh, or a user's own."""
