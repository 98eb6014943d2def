"""`condor_hold`."""

from anyq.compat.htcondor.acting import Action

main = Action("condor_hold", "hold", "hold", "held").main
