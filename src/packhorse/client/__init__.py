"""Talks to a head, and starts a personal one when there is no other."""
