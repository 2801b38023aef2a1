"""The device code of the scans."""
