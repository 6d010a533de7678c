"""What an Executor adds to a service session, so that its hosts behave as a process pool's workers do."""
