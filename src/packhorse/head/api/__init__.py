"""The native HTTP API. Importing a module of routes registers them."""
