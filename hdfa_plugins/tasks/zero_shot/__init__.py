"""Classes that have attributes but no samples."""
