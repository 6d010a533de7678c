"""From the options for tasks, cores and GPUs to the layout of a job or a step."""
