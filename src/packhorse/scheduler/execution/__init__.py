"""Carries a job from its first lease to its end."""
