"""Forwarded displays, created consoles and graphical sessions."""
