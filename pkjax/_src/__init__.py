"""The implementation. Only names that `pkjax` and its public namespaces export are stable."""
