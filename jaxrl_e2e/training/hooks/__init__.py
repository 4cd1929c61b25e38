"""Host code that reads or replaces the state between chunks."""
