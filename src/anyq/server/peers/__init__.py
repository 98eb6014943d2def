"""Servers that federate. `driver`, `adapter` and `link` use a peer as a pool; `reception` and the rest serve one."""
