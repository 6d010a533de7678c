"""The client's end of a task's standard streams."""
