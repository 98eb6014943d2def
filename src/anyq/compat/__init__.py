"""Commands that answer as a batch system's own do, for the tools and habits that expect them."""
