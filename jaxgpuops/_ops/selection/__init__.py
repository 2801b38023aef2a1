"""Selection: top-k, nearest neighbours, farthest points and sampling."""
