"""Turns the stored results into pages and a picture. `python -m docs.build` writes them."""
