"""DAGMan files."""
