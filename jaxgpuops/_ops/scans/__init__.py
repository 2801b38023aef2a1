"""Linear recurrences, cumulative sums within segments, and the selective scan."""
