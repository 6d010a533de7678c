"""The node manager: a pure `core`, a `manager` that does what it says, and an `executor` for the operating system."""
