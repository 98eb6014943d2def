import subprocess
import sys

PROGRAM = """
import sys
from anyq.client.api import Client
from anyq.errors import InputError
from anyq.formats import command_job

client, spec = Client(), command_job(["unused"], {}, sys.argv[1], {"WORD": "kept"})[0] | {"key": "once"}
commands = [["/bin/sh", "-c", f"echo $WORD {n} $ANYQ_JOB_ID > out{n}"] for n in range(3)]
print(*(list(client.submit_each(spec, commands)[0][0]) for _ in range(2)))
try:
    client.submit_each(spec | {"key": "bad"}, [["true"], ["a\\0b"]])
except InputError as error:
    print(error)
"""


def test_each_command_is_a_job_of_its_own_once_and_a_bad_one_refuses_them_all(make_user):
    anyq = make_user()
    anyq("server", "start")
    said = subprocess.check_output([sys.executable, "-c", PROGRAM, anyq.work], env=anyq.env, text=True).splitlines()
    assert said[0] == "[1, 2, 3] [1, 2, 3]" and "NUL" in said[1]
    anyq.finish(1, 2, 3)
    assert [anyq.lines(f"out{n}") for n in range(3)] == [[f"kept {n} {n + 1}"] for n in range(3)]
    assert len(anyq.json("jobs")) == 3
