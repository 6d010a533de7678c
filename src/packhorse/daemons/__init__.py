"""The long-running programs: a head, a node manager and their helpers, put together from the packages below."""
