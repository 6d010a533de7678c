"""The user's end of X11 forwarding."""
