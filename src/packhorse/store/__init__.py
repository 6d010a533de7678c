"""Keeps the cluster's present state in plain tables. It is not a log to replay."""
