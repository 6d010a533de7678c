"""Borrows nodes from a real Slurm."""
