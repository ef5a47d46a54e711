"""The response to one distribution, eq. (38): its bounds and its derivative."""
