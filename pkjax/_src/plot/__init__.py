"""matplotlib figures of results."""
