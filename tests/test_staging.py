"""A task's files there and back, by both ways: on a node that sees its folder, and through a depot."""

import errno
import itertools
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from anyq.agent import parcel
from anyq.agent.depot import CACHE_DAYS, Depot
from anyq.agent.placing import Ending
from anyq.agent.recipe import Task, command_of, fields
from anyq.agent.staging import Result, scratch_for
from anyq.server.arrivals import Fetched
from anyq.server.channel import Channel
from anyq.server.porter import Porter
from anyq.server.shipments import Shipment
from tests.testbed import wait_until


class Site:
    def __init__(self, folder, channel):
        self.folder = folder
        self.channel = channel
        self.home = folder / "project/home"
        self.home.mkdir(parents=True)
        self.depot = folder / "depot"
        self.porter = Porter()
        self.numbers = itertools.count(1)

    def sh(self, code):
        subprocess.run(["sh", "-ec", code], cwd=self.home, check=True)

    def submit(self, command=None, **staging):
        """Later than all that has been written so far, and earlier than all that will be, by the disk's clock."""
        self._next_tick()
        submitted_at = self._next_tick()
        number = next(self.numbers)
        command = {"argv": ["sh"], "cwd": str(self.home), "staging": {"keep_paths": True, **staging}, **(command or {})}
        logs = str(self.folder / f"logs/{number}")
        return {"job": number, "alias": 1, "logs": logs, "submitted_at": submitted_at, "command": command}

    def _next_tick(self):
        clock = self.folder / "clock"
        clock.touch()
        before = clock.stat().st_ctime
        while clock.stat().st_ctime == before:
            clock.touch()
        return clock.stat().st_ctime

    def start(self, job, index=0):
        """Stage its inputs, and return what runs some code as the task and brings its outputs home."""
        task = Task(next(self.numbers), index, 1, 0, None)
        shipment = Shipment(job, task, "pool", "node")
        if self.channel:
            names, problems = self.porter.send(self.channel, [path for _, path in shipment.inputs], None)
            assert not problems
            task = shipment.abroad(str(self.depot), names)
        command = command_of(job, task)
        values = fields(job, task, "pool", "node", "")
        scratch = scratch_for(command["staging"], values, command["cwd"], job["submitted_at"])
        try:
            scratch.fill(None)
        except ValueError:
            scratch.remove()
            raise

        def finish(code, outcome="exited"):
            with open(command.get("stdout", os.devnull), "w") as stdout:
                status = subprocess.run(["sh", "-ec", code], cwd=scratch.folder, stdout=stdout).returncode
            result = scratch.finish(outcome, status)
            if self.channel:
                ending = Ending.of("broken" if result.problem else outcome, status)
                (fetched,) = self.porter.fetch(self.channel, [shipment.waybill], [ending])
                result = Result(result.problem or fetched.problem, fetched.notes)
                self.channel.call("clear", [task.attempt])
            assert not os.path.exists(scratch.folder)
            return result

        return finish

    def run(self, code, **staging):
        return self.start(self.submit(**staging))(code)

    def files(self):
        """All at home: a file's text, a link's as "-> TEXT", and None for an empty folder."""
        found = {}
        for path in self.home.rglob("*"):
            name = str(path.relative_to(self.home))
            if path.is_symlink():
                found[name] = f"-> {os.readlink(path)}"
            elif path.is_file():
                found[name] = path.read_text().strip()
            elif not any(path.iterdir()):
                found[name] = None
        return found


@pytest.fixture
def remote(tmp_path):
    ours, theirs = socket.socketpair()
    with theirs, theirs.makefile("rb") as source, theirs.makefile("wb") as sink:
        thread = threading.Thread(target=Depot(str(tmp_path / "depot"), source, sink).serve)
        thread.start()
        channel = Channel(ours)
        channel.call("create")
        yield Site(tmp_path, channel)
        channel.close()
        thread.join()


@pytest.fixture(params=["local", "remote"])
def site(request, tmp_path):
    return Site(tmp_path, None) if request.param == "local" else request.getfixturevalue("remote")


@pytest.mark.parametrize("staging", [{"outputs": ["ckpt"]}, {"outputs": ["ckpt/*"]}, {"outputs": ["."]}, {}])
def test_what_a_task_did_not_change_does_not_come_back(site, staging):
    site.sh("mkdir ckpt ckpt/empty; cd ckpt; echo old | tee 1 2 gone; ln -s 1 link")
    job = site.submit(inputs=["ckpt"], **staging)
    first, second = site.start(job, 1), site.start(job, 2)
    site.sh("rm -r ckpt/gone ckpt/empty ckpt/link")
    assert first("echo new > ckpt/1") == Result()
    assert second("echo new > ckpt/2; chmod u+w ckpt/1") == Result()
    assert site.files() == {"ckpt/1": "new", "ckpt/2": "new"}


def test_tasks_start_while_others_outputs_arrive_in_their_input(site):
    site.sh("mkdir ckpt; echo half > ckpt/.anyq-partial-0; echo old > ckpt/1")
    assert site.run("ls -A ckpt > seen", inputs=["ckpt"]) == Result()
    assert site.files()["seen"] == "1"


def test_an_input_that_is_replaced_after_its_listing_travels_whole(tmp_path):
    (tmp_path / "in").write_text("old")
    listing = list(parcel.input_entries(str(tmp_path / "in")))
    (tmp_path / "in").write_text("new and longer")
    packed = bytearray()
    parcel.pack(listing, packed.extend)
    assert packed.endswith(b",14]\nnew and longer")


def test_a_change_shows_even_if_the_size_and_time_stay(site):
    site.sh("echo old > a")
    assert site.run("cp -p a b; echo new > a; touch -r b a; rm b", inputs=["a"]) == Result()
    assert site.files() == {"a": "new"}


@pytest.mark.parametrize(
    ("before", "meanwhile", "cause"),
    [
        ("echo old > out", "echo edited > out", "was written after the job was submitted"),
        ("", "echo made > out", "was written after the job was submitted"),
        (
            "echo old > out; echo older > a; touch -d 2001-01-01 a",
            "mv a out",
            "was written after the job was submitted",
        ),
        ("echo old > out; chmod a-w out", "", "is read-only"),
        ("echo old > real; ln -s real out", "", "is a link"),
        ("ln -s nowhere out", "", "is a link"),
        ("mkdir out; echo old > out/out", "", "is a folder"),
    ],
)
@pytest.mark.parametrize("staging", [{"outputs": ["out"]}, {}])
def test_both_survive_a_collision(site, staging, before, meanwhile, cause):
    site.sh(before)
    finish = site.start(site.submit(**staging))
    site.sh(meanwhile)
    here = site.files()
    result = finish("echo task > out")
    assert site.files() == here | {"out.anyq-1.0": "task"}
    assert result == Result(None, f"{site.home}/out {cause}; the task's version is {site.home}/out.anyq-1.0")


def test_an_input_that_both_sides_changed(site):
    site.sh("echo old > a")
    finish = site.start(site.submit(inputs=["a"]))
    site.sh("echo mine >> a")
    assert "a.anyq-1.0" in finish("echo task >> a").notes
    assert site.files() == {"a": "old\nmine", "a.anyq-1.0": "old\ntask"}


def test_an_input_that_changed_before_the_task_got_it_is_replaced(site):
    site.sh("echo 0 > a")
    job = site.submit(inputs=["a"], outputs=["a"])
    for index in (1, 2):
        assert site.start(job, index)(f"echo {index} >> a") == Result()
    assert site.files() == {"a": "0\n1\n2"}


def test_a_folder_does_not_replace_a_file(site):
    site.sh("echo old > out")
    assert "is not a folder" in site.run("mkdir -p out/deep; echo new > out/deep/a", outputs=["out"]).notes
    assert site.files() == {"out": "old", "out.anyq-1.0/deep/a": "new"}


def test_tasks_with_outputs_of_one_name(site):
    site.sh("echo earlier > out")
    job = site.submit(outputs=["out", "same"])
    results = [site.start(job, index)(f"echo {index} > out; echo same > same") for index in (1, 2)]
    assert site.files() == {"out": "1", "out.anyq-1.2": "2", "same": "same"}
    assert [result.notes is None for result in results] == [True, False]


def test_tasks_that_end_at_once_lose_nothing(tmp_path):
    site = Site(tmp_path, None)
    site.sh("for n in $(seq 40); do echo earlier > old$n; done")
    job = site.submit()
    tasks = [site.start(job, index) for index in range(6)]
    code = "for n in $(seq 40); do echo {0} $n > old$n; echo {0} $n > new$n; done"
    with ThreadPoolExecutor(len(tasks)) as threads:
        results = list(threads.map(lambda index: tasks[index](code.format(index)), range(6)))
    assert not any(result.problem for result in results)
    assert sorted(site.files().values()) == sorted(f"{index} {n}" for index in range(6) for n in [*range(1, 41)] * 2)


def test_a_rerun_replaces_the_earlier_result(site):
    for word in ("first", "second"):
        assert site.run(f"mkdir out; echo {word} > out/{word}; ln -s {word} out/last; echo {word} > out/a") == Result()
    assert site.files() == {"out/a": "second", "out/first": "first", "out/second": "second", "out/last": "-> second"}


def test_a_failed_task_replaces_no_good_result_but_a_retry_replaces_its_own(site):
    site.run("echo good > out")
    job = site.submit()
    assert "a task that failed" in site.start(job)("echo partial | tee out new; exit 1").notes
    assert site.files() == {"out": "good", "out.anyq-3.0": "partial", "new": "partial"}
    assert site.start(job)("echo further > new; exit 1") == Result()
    assert site.start(job)("echo whole | tee out new") == Result()
    assert site.files() == {"out": "whole", "out.anyq-3.0": "partial", "new": "whole"}


def test_a_task_that_lacks_an_output_has_failed(site):
    site.sh("echo good > a")
    assert "did not write b*" in site.run("echo partial > a", outputs=["a", "b*"]).problem
    assert site.files() == {"a": "good", "a.anyq-1.0": "partial"}


def test_the_checkpoint_of_a_task_that_timed_out_keeps_its_name(site):
    site.sh("echo 0 > state; echo good > out")
    job = site.submit(inputs=["state"])
    assert "state.before-anyq-1.0" in site.start(job)("echo 1 >> state; echo partial > out", "timed out").notes
    assert site.start(job)("echo 2 >> state", "timed out") == Result()
    assert site.files() == {"state": "0\n1\n2", "state.before-anyq-1.0": "0", "out": "good", "out.anyq-1.0": "partial"}


@pytest.mark.parametrize("staging", [{"outputs": ["up.txt"]}, {}])
def test_an_input_from_elsewhere_replaces_no_namesake(site, staging):
    site.sh("echo above > ../up.txt; echo unrelated > up.txt")
    assert site.run("cat up.txt", inputs=["../up.txt"], **staging) == Result()
    assert site.run("echo changed > up.txt", inputs=["../up.txt"], **staging).notes
    assert site.files() == {"up.txt": "unrelated", "up.txt.anyq-3.0": "changed"}
    assert (site.home.parent / "up.txt").read_text() == "above\n"


def test_an_unchanged_input_is_copied_to_where_it_is_remapped(site):
    site.sh("echo a > a")
    assert site.run("", inputs=["a"], outputs=["a"], remaps={"a": "copies/b"}) == Result()
    assert site.files() == {"a": "a", "copies/b": "a"}


def test_inputs_that_land_in_one_folder(site):
    site.sh("mkdir a b; echo 1 > a/x; echo 2 > b/y; echo same | tee a/z b/z")
    assert site.run("cat x y z > all", inputs=["a/", "b/"], keep_paths=False) == Result()
    assert site.files()["all"] == "1\n2\nsame"
    site.sh("echo other > b/z")
    with pytest.raises(ValueError, match="both would be z"):
        site.run("", inputs=["a/", "b/"], keep_paths=False)


def test_an_input_within_another(site):
    site.sh("mkdir d; echo 1 > d/x; chmod a-w d/x; ln -s x d/link")
    assert site.run("cat d/x d/link > all", inputs=["d", "d/x", "d/link"], outputs=["all"]) == Result()
    assert site.files()["all"] == "1\n1"


def test_an_output_within_another(site):
    assert site.run("mkdir d; echo 1 > d/x", outputs=["d", "d/x"], keep_paths=False) == Result()
    assert site.files() == {"d/x": "1", "x": "1"}


def test_wildcards(site):
    code = "mkdir run1 run2; touch a.dat b.dat .hidden.dat c.txt run1/x.dat run2/log 'odd[1]' odd1"
    assert site.run(code, outputs=["*.dat", "run?/log", "odd[1]"]) == Result()
    assert set(site.files()) == {"a.dat", "b.dat", "run2/log", "odd[1]"}


def test_empty_folders_and_links_go_out(site):
    site.sh(
        "mkdir -p d/empty; echo in > d/f; echo out > ../far;"
        "ln -s f d/near; ln -s none d/broken; ln -s ../../far d/far; ln -s . d/self"
    )
    code = "test -d d/empty; test ! -L d/far; { readlink d/near d/broken d/self; cat d/far; } > seen"
    assert site.run(code, inputs=["d"], outputs=["seen"]) == Result()
    assert site.files()["seen"].split() == ["f", "none", ".", "out"]


@pytest.mark.parametrize("staging", [{"outputs": ["out"]}, {}])
def test_empty_folders_and_links_come_back(site, staging):
    site.sh("echo in > in; echo far > ../far")
    code = (
        'mkdir -p out/empty; cd out; echo 1 > f; ln -s f near; ln -s "$PWD/f" whole; ln -s none broken; ln -s ../in in;'
        f"ln -s {site.home.parent}/far far; ln -s /no/such/file lost"
    )
    result = site.run(code, inputs=["in"], **staging)
    assert site.files() == {
        "in": "in",
        "out/empty": None,
        "out/f": "1",
        "out/near": "-> f",
        "out/whole": "-> f",
        "out/broken": "-> none",
        "out/in": "-> ../in",
        "out/far": "far",
    }
    assert result.notes == f"the link {site.home}/out/lost was left out: /no/such/file is not among the job's files"


def test_a_link_to_what_stays_behind_brings_its_content(site):
    assert site.run("mkdir tmp; echo 1 > tmp/r; ln -s tmp/r out", outputs=["out"]) == Result()
    assert site.files() == {"out": "1"}


def test_many_collisions_and_odd_names_make_few_notes(site):
    code = f"for name in 1 2 3 4 5 6 '\n' {'x' * 255}; do echo $$ > \"$name\"; done"
    job = site.submit()
    site.start(job, 1)(code)
    notes = site.start(job, 2)(code).notes.splitlines()
    assert len(site.files()) == 16
    assert notes[5:] == ["and 3 more; the copies have anyq-1.2 in their names"]


def test_streams_of_remote_tasks_that_share_a_file(remote):
    remote.sh("echo earlier > real; ln -s real log")
    job = remote.submit({"stdout": "log"})
    assert remote.start(job, 1)("echo 1; exit 1") == Result()
    assert "real.before-anyq-1.2" in remote.start(job, 2)("echo 2").notes
    assert remote.files() == {"log": "-> real", "real": "2", "real.before-anyq-1.2": "1"}


def test_the_outputs_of_a_wrapper_of_the_first_release_come_home(remote):
    shipment = Shipment(remote.submit(outputs=["./out/"]), Task(7, 0, 1, 0, None), "pool", "node")
    remote.sh(f"cd {remote.depot}/work; mkdir -p 7/out; echo 1 > 7/out/a; echo '[\"./out/\"]' > 7.outputs")
    assert remote.porter.fetch(remote.channel, [shipment.waybill], ["succeeded"]) == [Fetched()]
    assert remote.files() == {"out/a": "1"}


def test_a_damaged_list_of_outputs_fails_its_own_task_alone(remote):
    waybills = [Shipment(remote.submit(), Task(number, 0, 1, 0, None), "pool", "node").waybill for number in (7, 8)]
    (remote.depot / "work/7.outputs").touch()
    first, second = remote.porter.fetch(remote.channel, waybills, ["succeeded"] * 2)
    assert "damaged" in first.problem and second == Fetched()


def test_the_cache_drops_what_is_unused_and_not_waited_for(remote):
    remote.sh("echo 1 > unused; echo 2 > used; echo 3 > queued; echo 4 > new")

    def send(name):
        names, _ = Porter().send(remote.channel, [str(remote.home / name)], None)
        return remote.depot / "cache" / names[str(remote.home / name)]

    cached = {name: send(name) for name in ("unused", "used", "queued")}
    remote.channel.call("write", "orders", 1, {"parcels": [["queued", str(cached["queued"])]]})
    for path in cached.values():
        os.utime(path, (0, time.time() - (CACHE_DAYS - 1) * 86400))
    send("used")
    new = send("new")
    for path in cached.values():  # Two days pass.
        os.utime(path, (0, path.stat().st_mtime - 2 * 86400))
    wait_until(lambda: remote.channel.call("facts") and not cached["unused"].exists())
    assert set((remote.depot / "cache").iterdir()) == {cached["used"], cached["queued"], new}


def test_a_link_that_leads_in_a_circle_comes_home(site):
    assert site.run("ln -s loop loop") == Result()
    assert site.files() == {"loop": "-> loop"}


def test_a_changed_input_does_not_replace_another_file_of_the_same_content(site):
    site.sh("echo same | tee up.txt ../up.txt")
    assert "is not the file that the task was given" in site.run("echo changed > up.txt", inputs=["../up.txt"]).notes
    assert site.files() == {"up.txt": "same", "up.txt.anyq-1.0": "changed"}


def test_outputs_that_cannot_be_synced_fail_their_task_and_not_the_connection(remote, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail)
    assert "Input/output error" in remote.run("echo 1 > out").problem


def test_an_output_that_replaces_a_private_file_stays_private(site):
    site.sh("echo old > result; chmod 600 result")
    site.start(site.submit(outputs=["result"]))("echo new > result; chmod 755 result")
    result = site.home / "result"
    assert (result.read_text(), result.stat().st_mode & 0o066) == ("new\n", 0)
