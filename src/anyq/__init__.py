"""One queue in front of all your computing."""

__version__ = "0.1.0"
