"""The head's connections to its nodes, and the output that comes over them."""
