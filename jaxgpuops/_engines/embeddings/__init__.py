"""Lookups and bags of table rows, which embeddings, sparse steps and collections share."""
