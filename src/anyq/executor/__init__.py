"""Runs Python functions in workers that are anyq tasks.

`wire` and `worker` travel to the nodes as source, so they import only the standard library and `agent.dial`.
"""
