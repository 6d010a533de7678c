"""A runner: the process that starts a lease's tasks, one at a time, and watches over each."""
