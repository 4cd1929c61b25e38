"""Errors, printing, users' code and processes: what has nothing to do with learning."""
