"""The jobs that workers are doing now. A row counts only while its worker is alive."""

from typing import NamedTuple

from treadle.stores.database import Connection, Leases, lock_run
from treadle.stores.service import admissions, workers


class Job(NamedTuple):
    """Doing one twice is harmless."""

    kind: str  # a key of `worker.JOBS`
    agent: str
    id: str  # of a row in the store


def every(connection: Connection, leases: Leases) -> set[Job]:
    live = {each.worker for each in workers.live(connection, leases)}
    return {Job(*job) for *job, worker in connection.run("SELECT * FROM active_jobs") if worker in live}


def has_room(connection: Connection, leases: Leases, agent: str, most: int) -> bool:
    """For one more run. That stays true until this transaction ends."""
    admissions.lock_agent(connection, agent)
    return sum((job.kind, job.agent) == ("run", agent) for job in every(connection, leases)) < most


def take(connection: Connection, leases: Leases, job: Job, worker: str) -> bool:
    """False if another worker is doing it."""
    [(holder,)] = connection.run(
        "INSERT INTO active_jobs VALUES (?, ?, ?, ?)"
        " ON CONFLICT (kind, agent, id) DO UPDATE SET id = excluded.id RETURNING worker",
        *job,
        worker,
    )
    if holder != worker:
        if any(each.worker == holder for each in workers.live(connection, leases)):
            return False
        connection.run(
            "UPDATE active_jobs SET worker = ? WHERE kind = ? AND agent = ? AND id = ?", worker, *job
        )
    return True


def end(connection: Connection, job: Job, worker: str) -> None:
    connection.run(
        "DELETE FROM active_jobs WHERE kind = ? AND agent = ? AND id = ? AND worker = ?", *job, worker
    )


def try_writing(connection: Connection) -> None:
    """Raises if a driver could not write. It adds a row, since an update may need no space."""
    lock_run(connection, "")
    connection.run("INSERT INTO active_jobs VALUES ('', '', '', '')")
    end(connection, Job("", "", ""), "")
