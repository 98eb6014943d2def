"""Two-sided ClassAd matching. Expressions are parsed and evaluated only in a helper process, `worker`."""
