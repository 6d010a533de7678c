"""Runs the site's submission and activation filters."""
