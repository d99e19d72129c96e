"""A client of `spout serve` that stands in for an `Engine`."""
