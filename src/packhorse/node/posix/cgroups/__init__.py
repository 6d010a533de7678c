"""Contains runners, and limits what their tasks use."""
