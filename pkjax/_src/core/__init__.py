"""What every layer shares: pytrees, input validation, precision, devices and tracing."""
