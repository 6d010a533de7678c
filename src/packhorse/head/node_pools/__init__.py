"""Node pools. `planner` decides, `controller` does what it says for one pool, and `registry` has them all."""
