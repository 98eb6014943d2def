"""The commands that imitate HTCondor's."""
