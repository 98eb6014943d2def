"""`condor_rm`."""

from anyq.compat.htcondor.acting import Action

main = Action("condor_rm", "cancel", "remove", "marked for removal").main
