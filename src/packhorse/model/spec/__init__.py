"""What a user can ask for: the property tables, and the values, grammars and checks that they use."""
