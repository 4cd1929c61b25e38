"""What a run leaves: its metrics and its policies."""
