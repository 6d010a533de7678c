"""What a job must pass to enter the queue, or to be changed there."""
