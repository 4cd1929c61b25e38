"""What a traced or compiled program costs and reads, found without running it."""
