"""Segment reductions and embedding bags, on two operations: reduce rows, and spread to rows."""
