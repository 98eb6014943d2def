"""The reader of Grid Engine scripts."""
