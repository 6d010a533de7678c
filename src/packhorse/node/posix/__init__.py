"""Runs tasks on Linux.

The `executor`, in the node manager, asks the `forkserver` for a `runner` for each concurrent attempt. A runner is a
subreaper that runs one task at a time, so every descendant belongs to that task. It writes each start and result to a
`spool`, and outlives the node manager, whose successor finds it again by its socket.
"""
