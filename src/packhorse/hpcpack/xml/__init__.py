"""HPC Pack's XML for jobs, tasks and templates."""
