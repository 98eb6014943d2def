"""The reader of gLite and DIRAC job descriptions."""
