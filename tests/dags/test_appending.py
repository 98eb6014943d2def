"""Writing a user's files again after a crash."""

import os

from anyq.server.porter import Porter

EVENTS = [f"00{kind} (1.00{process}.000) 2030-01-01 00:00:00 Text\n...\n" for kind in "015" for process in "01"]
OTHERS = "000 (7.000.000) 2030-01-01 00:00:00 Text\n...\n"


def test_wherever_a_write_was_cut_short_the_next_completes_it(tmp_path):
    log, whole = tmp_path / "log", "".join(EVENTS)
    for cut in range(0, len(whole) + 1, 5):
        log.write_text(OTHERS + whole[:cut])
        assert Porter().append_events(str(log), EVENTS, 0o022, True) is None
        assert log.read_text() == OTHERS + whole


def test_a_new_log_gets_its_folder_and_the_jobs_umask(tmp_path):
    Porter().append_events(str(log := tmp_path / "logs" / "log"), EVENTS, 0o027, True)
    assert (log.read_text(), log.stat().st_mode & 0o777) == ("".join(EVENTS), 0o640)


def test_what_cannot_be_a_log_is_reported_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in Porter().append_events(str(tmp_path / "pipe"), EVENTS, 0, False)
    assert "Is a directory" in Porter().append_events(str(tmp_path), EVENTS, 0, False)


def test_a_rescue_file_is_written_once_and_set_aside_after_a_success(tmp_path):
    for text in ("DONE A\n", "DONE A\n", "DONE B\n"):
        Porter().keep_rescue(str(tmp_path / "d.dag"), text, 0o022)
    assert sorted(os.listdir(tmp_path)) == ["d.dag.rescue001", "d.dag.rescue002"]
    Porter().keep_rescue(str(tmp_path / "d.dag"), None, 0o022)
    assert sorted(os.listdir(tmp_path)) == ["d.dag.rescue001.old", "d.dag.rescue002.old"]
