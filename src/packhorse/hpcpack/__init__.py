"""HPC Pack's commands. Its syntax and its output formats stay in this package."""
