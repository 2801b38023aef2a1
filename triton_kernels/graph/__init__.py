"""Device code of the graph ops that the segment engine does not have itself."""
