"""One function for each event. `core` has the table of them."""
