"""The commands that run jobs and follow them."""
