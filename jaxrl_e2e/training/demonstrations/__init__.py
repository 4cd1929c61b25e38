"""`--demonstrations`: logged steps, from a file or a dict to a replay that the program reads."""
