"""The service round the scheduler: the commit loop, the native API and the links to nodes."""
