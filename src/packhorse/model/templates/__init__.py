"""Job templates, and what they make of a job."""
