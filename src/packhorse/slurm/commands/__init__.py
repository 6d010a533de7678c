"""Slurm's commands. Each is a module with a COMMAND and a `main`."""
