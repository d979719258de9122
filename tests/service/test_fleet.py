import pytest
from support.fleet import trial


@pytest.mark.timeout(400)
def test_a_fleet_loses_and_repeats_nothing_while_workers_die_and_the_database_restarts(
    postgres, wire, tmp_path
):
    report = trial(postgres, tmp_path, runs=48, concurrency=4)
    assert report.accepted == report.done == report.delivered == 48
    assert report.repeated == report.missing == []
    assert report.slot_gaps == {2}
    assert len(report.takeovers) == 3
    assert all(held and seconds < 30 for held, seconds in report.takeovers.values()), report.takeovers
