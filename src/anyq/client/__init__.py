"""Talks to the server. Workflow tools run `anyq submit` thousands of times, so this imports next to nothing."""
