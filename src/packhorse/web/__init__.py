"""The web console. It runs inside the head, and acts only through the native routes."""
