"""What the head, the nodes and their helpers say to each other."""
