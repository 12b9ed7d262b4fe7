"""Progress bars in a terminal and in a log."""

import sys

from imkern.runtime import progress


def run(steps):
    with progress.progress_bar("Reading", steps, mininterval=0, miniters=1) as bar:
        for _ in range(steps):
            bar.start_t -= 10  # each step takes ten seconds
            bar.update()


def test_a_log_gets_a_whole_line_every_half_minute(capsys):
    run(7)
    lines = capsys.readouterr().err.split("\n")
    assert [line.split()[:3] for line in lines] == [
        ["Reading:", "43%", "3/7"],
        ["Reading:", "86%", "6/7"],
        [],
    ]


def test_a_short_job_leaves_nothing_in_a_log(capsys):
    run(2)
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_every_step(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run(2)
    shown = capsys.readouterr().err
    assert [f"{done}/2" in shown for done in range(3)] == [True] * 3
