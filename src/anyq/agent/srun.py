"""`srun`, inside a task that came through anyq's `sbatch`. In a real Slurm job it hands over to the real one."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NoReturn

from anyq.agent.imitations import FIRST_ALIAS, NATIVE_ID, STEPS, without_imitations
from anyq.agent.step import Step, StepFailed, file_name
from anyq.agent.switches import BadSwitch, Switches

_READ = """
    n:ntasks= ntasks-per-node= N:nodes= c:cpus-per-task= G:gpus= gpus-per-node= gpus-per-task= gres= o:output= e:error=
    i:input= open-mode= l:label D:chdir= export= K:kill-on-bad-exit=? O:overcommit overlap J:job-name= mpi= W:wait=
    w:nodelist= jobid= gpu-bind= h:help
"""
# On one node, these choose nothing, or only tune what the job has been given already.
_WITHOUT_EFFECT = """
    u:unbuffered v:verbose exact exclusive=? s:oversubscribe cpu-bind= cpu_bind= mem-bind= m:distribution= hint=
    mem= mem-per-cpu= threads-per-core= E:preserve-env A:account= p:partition= q:qos= C:constraint= wckey= comment=
    Q:quiet
"""
_ONLY_IN_SLURM = """
    acctg-freq= bb= bbf= bcast=? bcast-exclude= b:begin= compress=? container= cpu-freq= d:dependency= deadline=
    delay-boot= epilog= gres-flags= H:hold I:immediate=? k:no-kill=? L:licenses= M:clusters= mail-type=
    mail-user= mcs-label= multi-prog nice=? het-group= power= priority= prolog= profile= propagate=? pty=?
    quit-on-interrupt reboot r:relative= S:core-spec= send-libs=? signal= slurmd-debug= spread-job switches=
    task-epilog= task-prolog= thread-spec= T:threads= t:time= time-min= use-min-nodes X:disable-status
    cluster-constraint= contiguous mincpus= reservation= tmp= F:nodefile= x:exclude= Z:no-allocate
    resv-ports=? sockets-per-node= cores-per-socket= ntasks-per-core= ntasks-per-socket= ntasks-per-gpu= cpus-per-gpu=
    gpu-freq= gpus-per-socket= mem-per-gpu= B:extra-node-info= accel-bind= network= tres-per-task= V:version
"""
_ONLY_AS_NONE = {"mpi": "none", "gpu-bind": "none"}
_STREAMS = ("input", "output", "error")


def main(words: list[str]) -> int:
    try:
        if NATIVE_ID in os.environ:
            _hand_over(words)
        if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal() and int(job) < FIRST_ALIAS:
            os.execve(_real_srun(), ["srun", *words], os.environ)
        switches = Switches("srun", _READ + _WITHOUT_EFFECT, _ONLY_IN_SLURM)
        given, command = switches.read(_long_kill_switch(words), in_any_order=False)
        options = dict(given)
        if "help" in options:
            print(switches.usage("COMMAND [ARGUMENTS]"))
            return 0
        if not command:
            raise StepFailed("fatal: No command given to execute.")
        if STEPS not in os.environ:
            raise StepFailed("error: anyq's srun works only inside a job from its sbatch; use `anyq run -- COMMAND`")
        return _step(options).run(words[-len(command) :])
    except BadSwitch as error:
        print(error, file=sys.stderr)
        return 255
    except StepFailed as error:
        print(f"srun: {error}", file=sys.stderr)
    except OSError as error:
        print(f"srun: error: {error.filename}: {error.strerror}", file=sys.stderr)
    return 1


def option_for_slurm(words: list[str]) -> str | None:
    """The first on this command line that only Slurm's srun can honour."""
    try:
        given, _ = Switches("srun", _READ + _WITHOUT_EFFECT + _ONLY_IN_SLURM).read(_long_kill_switch(words), False)
    except BadSwitch:
        return None
    theirs = re.findall(r"(?:\w:)?([\w-]+)", _ONLY_IN_SLURM)
    return next((name for name, value in given if name in theirs or _ONLY_AS_NONE.get(name, value) != value), None)


def _long_kill_switch(words: list[str]) -> list[str]:
    """getopt has no short options with an optional value."""
    return [re.sub("^-K([01])$", r"--kill-on-bad-exit=\1", word) for word in words]


def _real_srun() -> str:
    real = shutil.which("srun", path=without_imitations(os.environ).get("PATH"))
    if real is None:
        raise StepFailed("error: this is a Slurm job, but Slurm's own srun is not on its PATH")
    return real


def _hand_over(words: list[str]) -> NoReturn:
    """Slurm must be told the job's real id, while the ranks and their files go on using the imitated one."""
    environment, real = dict(os.environ), _real_srun()
    switches = Switches("srun", _READ + _WITHOUT_EFFECT + _ONLY_IN_SLURM)
    given, command = switches.read(_long_kill_switch(words), in_any_order=False)
    argv, identity = [real], dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), os.environ["SLURM_JOB_ID"])
    for name, value in given:
        value = file_name(value, {}) if name in _STREAMS else value
        value = environment[NATIVE_ID] if name == "jobid" and value in identity.values() else value
        argv.append(f"--{name}={value}" if value else f"--{name}")
    command = words[len(words) - len(command) :]
    if command and not any(name == "multi-prog" for name, _ in given):
        argv += ["env", *(f"{name}={value}" for name, value in identity.items())]
        if not shutil.which(command[0]) and shutil.which(here := f"./{command[0]}"):  # Slurm looks there, and env not.
            command[0] = here
        argv += ["nice", "-n0"] * ("=" in command[0])  # env would take it for a variable.
    environment |= dict.fromkeys(identity, environment[NATIVE_ID])
    os.execve(real, argv + command, environment)


def _count(options: dict[str, str], name: str) -> int:
    text = options.get(name)
    if text is not None and not re.fullmatch("[0-9]{1,9}", text):
        raise BadSwitch(f'srun: error: Invalid numeric value "{text}" for --{name}.')
    return int(text or 0)


def _step(options: dict[str, str]) -> Step:
    environ = os.environ
    own = {"nodelist": environ.get("SLURMD_NODENAME", ""), "jobid": environ["SLURM_JOB_ID"]}
    for name, usual in (_ONLY_AS_NONE | own).items():
        if options.get(name, usual) != usual:
            raise BadSwitch(f"srun: error: outside Slurm, anyq's srun supports only --{name}={usual}")
    if (nodes := _count({"nodes": options.get("nodes", "1").partition("-")[0]}, "nodes")) > 1:
        raise StepFailed(f"error: Only allocated 1 nodes asked for {nodes}")
    ranks = _count(options, "ntasks") or _count(options, "ntasks-per-node") or int(environ.get("SLURM_NTASKS", 1))
    step = Step(ranks, _count(options, "cpus-per-task"))
    step.gpus_per_rank = _count(options, "gpus-per-task")
    step.gpus = ranks * step.gpus_per_rank or _gpus(options)
    step.shares = bool({"overcommit", "overlap"} & options.keys()) or "SLURM_STEP_ID" in environ
    step.overcommits = "overcommit" in options
    step.streams = {name: options[name] for name in _STREAMS if name in options}
    step.appends = options.get("open-mode", environ.get("SLURM_OPEN_MODE", "t"))[:1] == "a"
    step.has_labels = "label" in options
    step.ends_at_failure = options.get("kill-on-bad-exit", "0") != "0"
    step.wait_s = _count(options, "wait")
    step.variables = _exported(options.get("export", "ALL"))
    if "job-name" in options:
        step.variables["SLURM_JOB_NAME"] = options["job-name"]
    if "chdir" in options:
        os.chdir(options["chdir"])
    return step


def _gpus(options: dict[str, str]) -> int | None:
    """None: all that the job has."""
    if "gres" in options:
        if options["gres"].lower() == "none":
            return 0
        if not (found := re.fullmatch(r"gpu(?::[A-Za-z][^:,]*)?(?::([0-9]{1,9}))?", options["gres"])):
            raise BadSwitch("srun: error: outside Slurm, anyq's srun supports --gres only for GPUs")
        return int(found[1] or 1)
    stated = (name for name in ("gpus", "gpus-per-node") if name in options)
    return next((_count({name: options[name].rpartition(":")[2]}, name) for name in stated), None)


def _exported(text: str) -> dict[str, str]:
    entries = text.split(",")
    keeps_all = "ALL" in map(str.upper, entries)
    kept = {
        name: value
        for name, value in os.environ.items()
        if keeps_all or name in entries or name.startswith(("SLURM", "ANYQ_", "CUDA_VISIBLE_DEVICES"))
    }
    return kept | dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
