"""Diagnostic tests. A run is made of ordinary jobs, so the scheduler knows nothing of it.

In the head, `routes` takes requests and `driver` carries runs along, as `progress`, `steps` and `results` decide.
On a node, `agent` runs each command in a copy of the run's folder. `command` is `packhorse test`.
"""
