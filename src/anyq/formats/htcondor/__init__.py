"""The reader of HTCondor submit files."""
