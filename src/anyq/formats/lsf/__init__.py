"""The reader of LSF scripts."""
