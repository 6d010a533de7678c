"""Starts a personal cluster, and keeps it whole."""
