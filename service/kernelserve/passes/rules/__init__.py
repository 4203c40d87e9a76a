"""The rewriting rules, in a file for each kind."""
