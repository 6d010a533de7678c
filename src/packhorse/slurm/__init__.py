"""Slurm's commands, as a thin layer over the job model. Each is a module with `main(words) -> int`."""
