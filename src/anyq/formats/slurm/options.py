"""Every option of sbatch, from Slurm 22.05 on, and what becomes of it."""

# Options are written as for getopt: a trailing "=" takes a value, and "=?" takes one only if it is attached.

# anyq acts on these itself, on any pool.
_READ = """
    account= array= begin= chdir= comment= constraint= cpus-per-gpu= cpus-per-task= dependency= error= exclude=
    exclusive=? export= export-file= gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= hold ignore-pbs
    input= job-name= mem= mem-per-cpu= mem-per-gpu= mincpus= nice=? no-requeue nodefile= nodelist= nodes=
    ntasks= ntasks-per-gpu= ntasks-per-node= open-mode= output= partition= requeue=? signal= tasks-per-node= time= tmp=
    tres-per-task=
"""
# These change only what sbatch prints.
_WITHOUT_EFFECT = "parsable quiet verbose"
# Slurm pools get these, and the job is still right without them.
_PASSED_ON = """
    acctg-freq= consolidate-segments contiguous core-spec= cores-per-socket= cpu-freq= deadline= delay-boot=
    distribution= extra= extra-node-info= gpu-bind= gpu-freq= gres-flags= hint= mail-type= mail-user= mcs-label=
    mem-bind= network= no-kill=? ntasks-per-core= ntasks-per-socket= oom-kill-step=? oversubscribe power= prefer=
    priority= profile= propagate=? qos= reboot reservation= resv-ports=? segment= sockets-per-node= spread-job
    spread-segments stepmgr switches= thread-spec= threads-per-core= time-min= tres-bind= use-min-nodes
    wait-all-nodes= wckey=
"""
# Slurm pools get these, and the job goes nowhere else.
_NEEDING_SLURM = "batch= bb= bbf= container= container-id= container-type= licenses= resources="

_NOT_HONOURED = {
    "cluster-constraint=": "choose a cluster with --pool",
    "clusters=": "choose a cluster with --pool",
    "get-user-env=?": "no login environment is loaded",
    "kill-on-invalid-dep=": "anyq's own rule for a dependency that cannot be met applies",
    "overcommit": "each rank gets cores of its own",
    "wait": "`anyq run` waits for a job",
}
_REFUSED = {
    "external": "it runs no script",
    "gid=": "a job runs as the user who submits it",
    "help": "it submits nothing",
    "test-only": "`anyq plan` shows what would happen",
    "uid=": "a job runs as the user who submits it",
    "usage": "it submits nothing",
    "version": "it submits nothing",
    "wrap=": "a script has a body of its own",
}


def _name(option: str) -> str:
    return option.rstrip("=?")


_ALL = [*f"{_READ} {_WITHOUT_EFFECT} {_PASSED_ON} {_NEEDING_SLURM}".split(), *_NOT_HONOURED, *_REFUSED]
VALUE_RULE = {_name(option): option[len(_name(option)) :] for option in _ALL}
PASSED_ON = frozenset(map(_name, _PASSED_ON.split()))
NEEDING_SLURM = frozenset(map(_name, _NEEDING_SLURM.split()))
NOT_HONOURED = {_name(option): remark for option, remark in _NOT_HONOURED.items()}
REFUSED = {_name(option): remark for option, remark in _REFUSED.items()}
SYNONYMS = {"tasks-per-node": "ntasks-per-node"}
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")

_SHORT = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error F:nodefile
    G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes n:ntasks
    O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time V:version v:verbose W:wait
    w:nodelist x:exclude
"""
SHORT = {pair[0]: pair[2:] for pair in _SHORT.split()}

# Options that SBATCH_<NAME> sets, and then the variables that are not named after their option.
_FROM_VARIABLES = """
    account acctg-freq batch clusters constraint container container-id core-spec cpus-per-gpu delay-boot distribution
    error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags hint
    ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu network no-kill no-requeue open-mode output overcommit
    partition power profile qos requeue reservation signal spread-job thread-spec threads-per-core tres-bind
    tres-per-task use-min-nodes wait wait-all-nodes wckey
"""
VARIABLES = {f"SBATCH_{name.upper().replace('-', '_')}": name for name in _FROM_VARIABLES.split()} | {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SBATCH_TIMELIMIT": "time",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
}
