"""HTCondor, through its command-line clients."""
