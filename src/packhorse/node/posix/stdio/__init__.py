"""The node's end of the streams that are attached to a client."""
