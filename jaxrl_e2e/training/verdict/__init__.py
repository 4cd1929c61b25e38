"""The verdict with which a run ends: its score beside baselines, and what went wrong."""
