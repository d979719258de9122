"""Two of the nights that benchmarks/night.py runs a hundred of. docs/tested.md says what a night checks."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import postgres
from support.needs import need
from support.night import night
from support.night_faults import FAULTS, database_of, faults_of

SEEDS = (22, 9)


def test_the_seeds_have_both_databases_and_every_kind_of_fault():
    assert {*map(database_of, SEEDS)} == {"sqlite", "postgresql"}
    assert {fault.kind for seed in SEEDS for fault in faults_of(seed)} == {*FAULTS}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_once_the_faults_stop_all_work_ends_with_nothing_repeated_and_health_told_the_truth(tmp_path_factory):
    need(sys.platform == "linux", "Linux's prlimit")
    need(postgres.programs(), "PostgreSQL's initdb and pg_ctl")
    folders = [tmp_path_factory.mktemp(f"night-{seed}-") for seed in SEEDS]
    with ThreadPoolExecutor() as threads:  # side by side, since a night is mostly waiting
        reports = [*threads.map(night, SEEDS, folders)]
    assert not any(report.problems for report in reports), "\n".join(map(str, reports))
