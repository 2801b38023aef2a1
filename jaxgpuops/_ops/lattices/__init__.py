"""Sequence losses that sum over a lattice of alignments: CTC and the transducer."""
