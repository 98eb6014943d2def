"""The Python API. `anyq` itself exports its names."""
