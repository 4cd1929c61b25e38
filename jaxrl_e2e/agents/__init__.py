"""The algorithms: mathematics for one member, with no knowledge of the mesh."""
