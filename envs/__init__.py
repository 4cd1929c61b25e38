"""Adapters from other env APIs to ours, the bridge to host simulators, and name lookup."""
