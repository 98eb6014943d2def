"""`condor_release`."""

from anyq.compat.htcondor.acting import Action

main = Action("condor_release", "release", "release", "released").main
