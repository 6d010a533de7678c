"""Service sessions: a client, a broker beside it, and hosts that are the sub-tasks of an ordinary job."""
