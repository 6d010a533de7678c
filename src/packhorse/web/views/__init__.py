"""The console's pages and their forms."""
