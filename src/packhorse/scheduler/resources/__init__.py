"""Who holds which slots and licences, and what they have used."""
