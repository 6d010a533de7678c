"""Elastic pools. `planner` decides, `keeper` does what it says for one pool, and `registry` has them all."""
