"""The server: the shell that does the core's I/O."""
