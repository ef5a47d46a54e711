"""The `pkjax` command."""
