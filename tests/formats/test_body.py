"""What a script's body needs."""

import shutil
import subprocess

import pytest

from anyq.formats import command_job, software


@pytest.mark.parametrize(
    "body",
    [
        "srun a",
        "/usr/bin/srun a",
        "A=1 B='x y' srun a",
        "cd x && time srun a | tee b",
        "for n in 1 2; do srun a & done",
        "if ! srun a; then :; fi",
        'echo "on $(srun hostname)"',
        "echo `srun hostname`",
        "cat <(srun a)",
        "cat <<EOF\n$(srun a)\nEOF",
        "cat <<-EOF\n\tit's text\n\tEOF\nsrun a",
        "echo $((1 << 2)) $# ${#a}\nsrun a",
        "timeout -s INT 5m env -u X Y=1 nice -n 5 srun a",
        "case $1 in\n a|b) srun a;;\nesac",
        "case $1 in a) :;; esac\nsrun a",
        "f() { srun a; }",
        "function f {\n srun a\n}",
        'RUN="srun -n1"\n$RUN a',
        'run=(srun -n1)\n"${run[@]}" a',
        "bash -lc 'cd x; srun a'",
        'eval "srun a"',
        '2>log > "a b" \\\n srun a',
        'parallel -j 4 "srun -n1 a {}" ::: 1 2',
        "echo $'it\\'s' # it's\nsrun a",
    ],
)
def test_a_command_that_runs_is_seen(folder, body):
    job = folder.sbatch("-t 5", body)
    assert (job["system"], job["system_reason"]) == ("slurm", "it calls srun")


@pytest.mark.parametrize(
    "body",
    [
        "# srun a",
        "a # ; srun a",
        "echo srun module load x",
        'echo "first\nsrun a; mpirun b"',
        "echo '$(srun a)'",
        "cat <<EOF\nsrun a\nmodule load x\nEOF",
        "cat <<'EOF'\n$(srun a)\nEOF",
        "echo a \\\n srun",
        "case $1 in\n srun|mpirun) :;;\n conda) :;;\nesac",
        "tools=(srun mpirun)",
        "command -v srun",
        "./my_srun > srun",
        "for tool in srun conda; do :; done",
        "source venv/bin/activate",
    ],
)
def test_a_mere_mention_is_not(folder, body):
    assert not {"system", "software"} & set(folder.sbatch("-t 5", body))


def test_other_languages_are_searched_for_command_strings(folder):
    head = "#!/usr/bin/env python3\n#SBATCH -t 5\n"
    assert folder.read(head + "os.system('mpirun a')")["system_reason"] == "it calls mpirun"
    assert not {"system", "software"} & set(folder.read(head + "# 'srun'\nmodule = 1\nprint('no srun')"))


def test_software_is_recorded_for_every_format(folder):
    folder.write("uses.sh", "#!/bin/bash\nml gcc\nmamba run x")
    assert folder.read("executable = uses.sh\nqueue")["software"] == ["module", "conda"]
    job = folder.read("#!/bin/bash\nmodule load mpi\nmpirun a")
    assert (job["software"], job["software_here"], "system" in job) == (["module"], [], False)
    assert command_job(["bash", "-c", "conda activate x"], {}, "/", {})[0]["software"] == ["conda"]


MODULE_FUNCTION = {"BASH_FUNC_module%%": "() { :\n}"}
GUARD = "case $- in\n    *i*) ;;\n      *) return;;\nesac\n"


@pytest.fixture
def site(folder):
    """A home folder with a module system, and a conda whose program refuses to activate, as the real one does."""
    folder.write("init.sh", "module() { :; }")
    folder.write("conda/etc/profile.d/conda.sh", "conda() { :; }")
    folder.write("conda/bin/activate", ":", 0o755)
    answers = f"activate) exit 1;; info) echo {folder.path}/conda;; shell.bash) echo 'conda() {{ :; }}';;"
    folder.write("conda/bin/conda", f"#!/bin/sh\ncase $1 in {answers} esac", 0o755)
    folder.write("guarded", GUARD + ". ~/conda/etc/profile.d/conda.sh")
    folder.write("open", 'setup="$($HOME/conda/bin/conda shell.bash hook)"\neval "$setup"')
    return folder


@pytest.mark.skipif(not shutil.which("bash") or shutil.which("module"), reason="needs bash, and no real module")
@pytest.mark.parametrize(
    ("shell", "body", "variables", "works"),
    [
        ("bash", "module load x", {}, False),
        ("bash", "module load x", MODULE_FUNCTION, True),
        ("bash", "module load x", {"BASH_ENV": "$HOME/init.sh"}, True),
        ("bash", ". ./init.sh\nmodule load x", {}, True),
        ("bash", "module load x\n. ./init.sh", {}, False),
        ("bash", "source /absent/modules.sh\nmodule load x", {}, False),
        ("bash", "module() { :; }\nmodule load x", {}, True),
        ("sh", ". $HOME/init.sh\nmodule load x", {}, True),
        ("bash", "conda run x", {}, False),
        ("bash", "PATH=~/conda/bin:$PATH\nconda run x", {}, True),
        ("bash", "PATH=~/conda/bin:$PATH\nconda activate x", {}, False),
        ("bash", "PATH=~/conda/bin:$PATH\nsource activate x", {}, True),
        ("bash", "source activate x", {}, False),
        ("bash", 'PATH=~/conda/bin:$PATH\neval "$(conda shell.bash hook)"\nconda activate x', {}, True),
        ("bash", 'eval "$(conda shell.bash hook)"\nconda activate x', {}, False),
        ("bash", "PATH=~/conda/bin\n. $(conda info --base)/etc/profile.d/conda.sh\nconda activate x", {}, True),
        ("bash", 'B=$HOME/conda\nsource "${B}/etc/profile.d/conda.sh"\nconda activate x', {}, True),
        ("bash", "source ~/guarded\nconda activate x", {}, False),
        ("bash", "source ~/open\nconda activate x", {}, True),
    ],
)
def test_software_is_here_only_if_the_script_really_works(site, shell, body, variables, works):
    environ = {"HOME": str(site.path), "PATH": "/usr/bin:/bin", **variables}
    job = site.read(f"#!/bin/{shell}\n{body}", environ=environ)
    ran = subprocess.run([shell, "-e", "job"], cwd=site.path, env=environ, capture_output=True)
    assert (job["software_here"] == job["software"], ran.returncode == 0) == (works, works)


def test_a_login_shell_has_what_the_profile_defines(site, monkeypatch):
    monkeypatch.setattr(software, "SYSTEM_PROFILE", str(site.write("profile", "for f in ~/in*.sh; do . $f; done")))
    environ = {"HOME": str(site.path)}
    assert site.read("#!/bin/bash -l\nmodule load x", environ=environ)["software_here"] == ["module"]
    assert site.read("#!/bin/bash\nmodule load x", environ=environ)["software_here"] == []


def test_the_export_rule_decides_whether_a_function_arrives(folder):
    folder.write("uses.sh", "#!/bin/bash\nmodule load x")
    for getenv, here in (("true", ["module"]), ("false", [])):
        job = folder.read(f"executable = uses.sh\ngetenv = {getenv}\nqueue", environ=MODULE_FUNCTION)
        assert job["software_here"] == here
