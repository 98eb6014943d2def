"""The `anyq` command."""
