"""The host part of a run: set-up, the loop over chunks, checkpoints and logs."""
