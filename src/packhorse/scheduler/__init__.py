"""The pure core of the head: it decides, and does nothing. It has no I/O, clock or randomness.

From the bottom up: `state` and `cluster` hold the live objects, and the folders are `resources`, `execution`,
`admission`, `placement` and `handlers`. Each imports only those before it. `core` is the one door to all of it.
"""
