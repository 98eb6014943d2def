"""HTCondor-CE's job routes, converted for `anyq init`."""
