"""What earlier releases wrote, in today's form. The files themselves stay as they are."""
