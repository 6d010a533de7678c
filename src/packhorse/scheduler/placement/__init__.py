"""Chooses which work starts next, and where."""
