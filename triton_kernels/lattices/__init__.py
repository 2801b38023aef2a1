"""The device code of the sequence losses."""
