"""One absl binary per command, and the shipped presets."""
