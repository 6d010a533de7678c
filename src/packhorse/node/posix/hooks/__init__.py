"""Runs a site's scripts and plugins."""
