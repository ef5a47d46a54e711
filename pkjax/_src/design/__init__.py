"""The infimum over nu: the design, and the certificate of its lower bound."""
