"""However a file is damaged, reading it gives a sound job or an InputError."""

import contextlib
import re

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from anyq.errors import InputError
from anyq.server import validation
from anyq.spec import JobSpec
from tests.formats import samples
from tests.formats.jobs import tasks

SCRIPT = """\
#!/bin/bash -l
#SBATCH -J "a b" --time=1-2:03 --mem 2G -N 2 -n4 --gres=gpu:a:2 # why
#SBATCH --array=1-9:2%3 -o %x_%3a.out -C "a&(b|c)" -x n[1-3] --export=ALL,A=1
#SBATCH --begin=2031-01-02T03:04 -d afterok:1 --signal=B:USR1@5 --nice=3 -q high
. $HOME/init; module load x
case $1 in a) echo "$(srun `date`)" $((1+2));; esac
cat <<END
$SLURM_JOB_ID
END
"""
SUBMIT_FILE = """\
executable = /bin/true
n = $(Process) + 1
arguments = "$INT(n,%03d) '$Fnx(a)' $CHOICE(Step,x,y) $SUBSTR(b,1,2) $$([1+2])"
environment = A=$(Cluster);B=$ENV(B:c)
if defined n
  request_memory = $(b)
else
  request_disk = 2 * (3 + 4)
endif
requirements = regexp("a", Name) && \\
  ProcId < 3
+MaxRuntime = 60
transfer_output_remaps = "a = o/$INT(Process,%02d)"
max_retries = 2
queue 2 a,b from [0:2] (
  d/x.txt, 1G
  y 200
)
queue in a, b
"""
# There is no "|", which would make the reader run a command.
JUNK = [*"\"'\\$(){}[]<>#%:=,-*/.!&;` \n\t\x000²é\x85\u2028", "$(", "$(Process)", "$(Cluster)", "9" * 30, "1e999"]
EDITS = st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 6), st.sampled_from(["", "queue", *JUNK])), max_size=4)


SAMPLES = {"sbatch": SCRIPT, "submit file": SUBMIT_FILE, **samples.ALL}


@pytest.fixture(autouse=True)
def files(folder):
    for name, text in samples.FILES.items():
        folder.write(name, text)


@pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)
def test_a_file_saved_on_windows_reads_like_a_clean_one(folder, text):
    clean, notes = folder.read(text), folder.notes
    assert (folder.read("\ufeff" + text.replace("\n", "\r\n")), folder.notes) == (clean, notes)


@pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=EDITS)
def test_damage_gives_only_input_errors(folder, text, edits):
    for start, length, junk in edits:
        start %= len(text)
        text = text[:start] + junk + text[start + length :]
    try:
        job = folder.read(text)
    except InputError as error:
        assert edits and re.match(r"job:\d+: \S", str(error)) and "\0" not in str(error)
    else:
        with contextlib.suppress(InputError):
            validation.check(job)
        assert "\\u0000" not in msgspec.json.encode(msgspec.convert(job, JobSpec)).decode()
        assert sum(part["count"] for part in job["parts"]) > 1000 or all(each["argv"] for each in tasks(job))
