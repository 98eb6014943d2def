"""The adapter for LSF."""
