"""Runs tasks on Windows.

The `executor` gives each piece of work a `runner`, a thread of the node manager. It takes a `logon` for the job's user
and makes one `attempt` after another. Every program runs in a job object, a `tree`, which ends with the node manager.
"""
