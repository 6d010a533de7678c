"""Starts, finds and ends processes, as a given account."""
