from support.killing import kill_repeatedly


def test_kill_9_repeats_no_effect_and_loses_no_run(tmp_path):
    tally = kill_repeatedly(25, tmp_path)
    assert (tally.kills, tally.repeated, tally.missed, tally.lost) == (25, 0, 0, 0)
