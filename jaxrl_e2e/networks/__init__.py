"""Flax torsos, memory and action heads."""
