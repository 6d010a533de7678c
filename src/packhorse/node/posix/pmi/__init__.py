"""Lets the ranks of an MPI program that `srun` starts find each other."""
