"""A runner: the process that makes the attempts of its work, one at a time, and watches over each."""
