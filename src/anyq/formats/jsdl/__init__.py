"""The reader of JSDL 1.0 documents."""
