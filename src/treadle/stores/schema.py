"""The tables. A store's format is the number of migrations that it has had."""

import re
from collections.abc import Mapping

from treadle.core.errors import StoreError
from treadle.stores import labels
from treadle.stores.database import Connection

# A released migration never changes. Column types are {text}, {int}, {real} and {bytes}.
# Every table has a primary key, which `copy_store` pages by.
# In SQLite an index may have `_2` after its name: see sqlite_rewrite.py.
# A read-only store is not migrated, so a reader asks `Connection.has` before it uses a later table.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        # One row for each append. `seq` is the journal's length after it.
        """CREATE TABLE entries (
            run {text} NOT NULL, seq {int} NOT NULL, format {int} NOT NULL, body {bytes} NOT NULL,
            PRIMARY KEY (run, seq))""",
        "CREATE TABLE blobs (hash {text} NOT NULL PRIMARY KEY, body {bytes} NOT NULL)",
        "CREATE TABLE blob_uses (run {text} NOT NULL, hash {text} NOT NULL, PRIMARY KEY (run, hash))",
        "CREATE INDEX blob_users ON blob_uses (hash)",
        # `root` is null for a root. `posted` counts all mail ever left. `asking` digests the open requests.
        """CREATE TABLE runs (
            id {text} NOT NULL PRIMARY KEY, root {text}, agent {text} NOT NULL, created {real} NOT NULL,
            updated {real} NOT NULL, outcome {text} NOT NULL, seq {int} NOT NULL, token {text},
            posted {int} NOT NULL, asking {text} NOT NULL, summary {bytes} NOT NULL)""",
        "CREATE INDEX roots ON runs (created, id) WHERE root IS NULL",
        "CREATE INDEX roots_by_agent ON runs (agent, created, id, outcome) WHERE root IS NULL",
        "CREATE INDEX roots_by_outcome ON runs (outcome, created, id, agent) WHERE root IS NULL",
        "CREATE INDEX descendants ON runs (root) WHERE root IS NOT NULL",
        """CREATE TABLE mail (
            run {text} NOT NULL, id {int} NOT NULL, format {int} NOT NULL, body {bytes} NOT NULL,
            PRIMARY KEY (run, id))""",
        """CREATE TABLE requests (
            id {text} NOT NULL PRIMARY KEY, run {text} NOT NULL, state {text} NOT NULL,
            created {real} NOT NULL, expires {real}, body {bytes} NOT NULL)""",
        "CREATE INDEX requests_by_run ON requests (run)",
        "CREATE INDEX inbox ON requests (created, id, expires) WHERE state = 'open'",
        "CREATE INDEX expiring ON requests (expires) WHERE state = 'open' AND expires IS NOT NULL",
        """CREATE TABLE notes (
            scope {text} NOT NULL, key {text} NOT NULL, saved {real} NOT NULL, note {text} NOT NULL,
            PRIMARY KEY (scope, key))""",
        # The service.
        """CREATE TABLE workers (
            id {text} NOT NULL, agent {text} NOT NULL, token {text} NOT NULL, since {real} NOT NULL,
            PRIMARY KEY (id, agent))""",
        # One row for each admitted message. `digest` is of its content.
        """CREATE TABLE arrivals (
            id {text} NOT NULL PRIMARY KEY, run {text} NOT NULL, agent {text} NOT NULL, at {real} NOT NULL,
            digest {text} NOT NULL)""",
        "CREATE INDEX arrivals_by_agent ON arrivals (agent, at)",
        "CREATE INDEX arrivals_by_run ON arrivals (run)",
        "CREATE TABLE gates (agent {text} NOT NULL PRIMARY KEY)",  # rows to lock
        # The runs that a service started or sent a message to, and how much of their cost is in `spend`.
        "CREATE TABLE tended (run {text} NOT NULL PRIMARY KEY, cost {real} NOT NULL)",
        """CREATE TABLE spend (
            agent {text} NOT NULL, day {int} NOT NULL, cost {real} NOT NULL, PRIMARY KEY (agent, day))""",
        # Outcomes that no service has acted on yet.
        """CREATE TABLE endings (
            run {text} NOT NULL, seq {int} NOT NULL, agent {text} NOT NULL, at {real} NOT NULL,
            PRIMARY KEY (run, seq))""",
        "CREATE INDEX endings_in_order ON endings (at, seq)",
        """CREATE TABLE outbox (
            id {text} NOT NULL PRIMARY KEY, run {text} NOT NULL, agent {text} NOT NULL, type {text} NOT NULL,
            target {text} NOT NULL, place {int} NOT NULL, label {text} NOT NULL, created {real} NOT NULL,
            due {real} NOT NULL, state {text} NOT NULL, attempts {int} NOT NULL, error {text},
            body {bytes} NOT NULL)""",
        "CREATE INDEX outbox_by_run ON outbox (run)",
        "CREATE INDEX outbox_by_state ON outbox (state, agent, due)",
        "CREATE INDEX outbox_by_age ON outbox (created)",
        """CREATE TABLE timers (
            id {text} NOT NULL PRIMARY KEY, agent {text} NOT NULL, due {real} NOT NULL, body {bytes})""",
        "CREATE INDEX timers_by_agent ON timers (agent, due)",
    ),
    (
        # The search index, which search_index.py explains.
        """CREATE TABLE segments (
            id {int} NOT NULL PRIMARY KEY, newest {real} NOT NULL, words {bytes} NOT NULL,
            trees {bytes} NOT NULL, postings {bytes} NOT NULL)""",
        """CREATE TABLE segment_trees (
            root {text} NOT NULL, segment {int} NOT NULL, PRIMARY KEY (root, segment))""",
        "CREATE TABLE unindexed (run {text} NOT NULL PRIMARY KEY, seq {int} NOT NULL, nonce {text} NOT NULL)",
        "INSERT INTO unindexed SELECT id, 0, '' FROM runs",
        """CREATE TABLE active_jobs (
            kind {text} NOT NULL, agent {text} NOT NULL, id {text} NOT NULL, worker {text} NOT NULL,
            PRIMARY KEY (kind, agent, id))""",
        # What parked runs wait for. The row of an outage has '' for its call.
        # named_events.py explains `unmatched`.
        """CREATE TABLE waits (
            run {text} NOT NULL, call {text} NOT NULL, root {text} NOT NULL, wake {real}, source {text},
            event {text}, unmatched {int}, body {bytes}, began {real}, PRIMARY KEY (run, call))""",
        "CREATE INDEX waits_by_time ON waits (wake) WHERE wake IS NOT NULL",
        "CREATE INDEX waits_by_start ON waits (began) WHERE began IS NOT NULL",  # of calls that have a time
        "CREATE INDEX waits_by_source ON waits (source, wake) WHERE source IS NOT NULL",
        "CREATE INDEX waits_by_event ON waits (event) WHERE event IS NOT NULL",
        "CREATE INDEX unmatched_waits ON waits (unmatched) WHERE unmatched = 1",
        "CREATE INDEX deferred_runs ON waits (run) WHERE call = ''",
        # The workspaces that Treadle made. `due` is null while one has to stay.
        "CREATE TABLE folders (run {text} NOT NULL PRIMARY KEY, path {text} NOT NULL, due {real})",
        "CREATE INDEX folders_by_time ON folders (due) WHERE due IS NOT NULL",
        """CREATE TABLE labels (
            run {text} NOT NULL, label {text} NOT NULL, began {real} NOT NULL, PRIMARY KEY (run, label))""",
        "CREATE INDEX runs_by_label ON labels (label, began, run)",
        "CREATE TABLE unwiped (id {text} NOT NULL PRIMARY KEY)",  # see erasure.py
        "CREATE TABLE open_batches (digest {text} NOT NULL PRIMARY KEY, name {text} NOT NULL)",
        """CREATE TABLE batch_budgets (
            id {text} NOT NULL PRIMARY KEY, tokens {real}, cost {real},
            used_tokens {real}, used_cost {real})""",
        """CREATE TABLE named_events (
            id {text} NOT NULL PRIMARY KEY, agent {text} NOT NULL, name {text} NOT NULL, at {real} NOT NULL,
            body {bytes} NOT NULL, firing {text} NOT NULL, unmatched {int})""",
        "CREATE INDEX events_by_firing ON named_events (firing)",
        # The runs that fired an event, were started by it or received it.
        "CREATE TABLE event_uses (run {text} NOT NULL, firing {text} NOT NULL, PRIMARY KEY (run, firing))",
        "CREATE INDEX event_users ON event_uses (firing)",
        "CREATE INDEX events_by_name ON named_events (agent, name, at, id)",
        "CREATE INDEX unmatched_events ON named_events (at, id) WHERE unmatched = 1",
        """CREATE TABLE outages (
            source {text} NOT NULL PRIMARY KEY, agent {text} NOT NULL, fault {text} NOT NULL,
            detail {text} NOT NULL, since {real} NOT NULL, probe_at {real} NOT NULL, failures {int} NOT NULL,
            ended {real})""",
        # `ended` is null while the pause lasts.
        "CREATE TABLE pauses (agent {text} NOT NULL PRIMARY KEY, ended {real})",
        "CREATE TABLE served (agent {text} NOT NULL PRIMARY KEY, file {text} NOT NULL)",
        "INSERT INTO served SELECT DISTINCT agent, '' FROM arrivals",
        """CREATE TABLE commands (
            worker {text} NOT NULL, id {text} NOT NULL, agent {text}, reply {bytes},
            PRIMARY KEY (worker, id))""",
        "CREATE INDEX outbox_by_target ON outbox (agent, target, due) WHERE state = 'pending'",
        """CREATE TABLE failing_targets (
            agent {text} NOT NULL, target {text} NOT NULL, since {real} NOT NULL, tried {real} NOT NULL,
            probe_at {real} NOT NULL, held_until {real} NOT NULL, PRIMARY KEY (agent, target))""",
        """CREATE TABLE waiting_line (
            run {text} NOT NULL, ticket {text} NOT NULL, seen {real} NOT NULL, PRIMARY KEY (run, ticket))""",
        # See queued_messages.py. `body` is null once the message is mail, and `after` until then.
        """CREATE TABLE queued_messages (
            run {text} NOT NULL, place {int} NOT NULL, id {text} NOT NULL, format {int} NOT NULL,
            body {bytes}, after {int}, PRIMARY KEY (run, place))""",
        "CREATE INDEX messages_to_release ON queued_messages (run, place) WHERE after IS NULL",
        # What runs wrote after reading untrusted text. Nothing says what the writers of older notes had read.
        "CREATE TABLE untrusted_files (path {text} NOT NULL PRIMARY KEY, steered {int} NOT NULL)",
        "CREATE TABLE untrusted_notes (scope {text} NOT NULL, key {text} NOT NULL, PRIMARY KEY (scope, key))",
        "INSERT INTO untrusted_notes SELECT scope, key FROM notes",
        # How far a message that is sent in parts has got.
        """CREATE TABLE sent_parts (
            delivery {text} NOT NULL, target {text} NOT NULL, parts {int} NOT NULL,
            PRIMARY KEY (delivery, target))""",
        # `buttons` is 1 while the message shows its request as open.
        """CREATE TABLE slack_messages (
            delivery {text} NOT NULL, target {text} NOT NULL, run {text} NOT NULL, agent {text} NOT NULL,
            channel {text} NOT NULL, ts {text} NOT NULL, request {text}, buttons {int} NOT NULL,
            updates {int} NOT NULL, PRIMARY KEY (delivery, target))""",
        "CREATE INDEX slack_messages_by_run ON slack_messages (run)",
        "CREATE INDEX slack_messages_by_place ON slack_messages (channel, ts)",
        "CREATE INDEX slack_buttons ON slack_messages (agent) WHERE buttons = 1",
        "CREATE TABLE link_keys (secret {text} NOT NULL PRIMARY KEY)",
    ),
]
TABLES = re.findall(r"CREATE TABLE (\w+)", str(MIGRATIONS))
# Their rows are copied and deleted with the run that the column `run` names.
RUN_TABLES = (
    "entries", "mail", "queued_messages", "requests", "waits", "arrivals", "tended", "endings", "outbox",
    "event_uses", "slack_messages",
)  # fmt: skip


def check_format(found: int, store: str) -> None:
    if found > len(MIGRATIONS):
        raise StoreError(
            f"The store {store} has a newer format ({found}) than this Treadle reads ({len(MIGRATIONS)}). "
            "Upgrade Treadle, or name another store."
        )


def migrate(connection: Connection, found: int, types: Mapping[str, str]) -> None:
    for migration in MIGRATIONS[found:]:
        for statement in migration:
            connection.run(statement.format_map(types))
    if found == 1:
        labels.fill(connection)
