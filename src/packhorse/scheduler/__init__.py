"""The pure core of the head: it decides, and does nothing. It has no I/O, clock or randomness.

From the bottom up: `state` holds the live objects; `allocator` moves slots between nodes and jobs; `tasks` tracks
sub-tasks and dependencies; `leases` sends work out and takes results in; `node_stages` has jobs join and leave nodes;
`lifecycle` moves jobs through their states; `placement` finds room; `policy` says who gets it. The `*_requests`,
`nodes`, `steps` and `configuration` modules handle events, and `core` is the one door to all of it.
"""
