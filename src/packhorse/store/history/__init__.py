"""Searches and adds up what jobs have done, however long the history."""
