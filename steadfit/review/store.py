"""Durable storage of annotation events, in a DVC-tracked log file and a SQLite database.

The extract stage reads the log file, which DVC and git commands can replace with an older version.
Every event is therefore also in a database in the git directory, which they never modify.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from steadfit.core.io import write_bytes
from steadfit.formats import decisions
from steadfit.formats.decisions import DECISIONS_PATH, AnnotationEvent
from steadfit.project.dvc_files import DvcFile, check_git_identity
from steadfit.project.repository import run_dvc, run_git
from steadfit.runtime.errors import SteadfitError

_LOCK_TIMEOUT_SECONDS = 30  # for another process's transaction


class DecisionStore:
    """The union of the events in the log file and the database. Not thread-safe."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.events: dict[str, AnnotationEvent] = {}  # keyed by JSON line
        self.is_log_frozen = False  # during a pipeline run, events go only to the database
        self._log_path = root / DECISIONS_PATH
        self._dvc_file = DvcFile(root, f"{DECISIONS_PATH.as_posix()}.dvc")
        self._database_path = _get_database_path(root)
        self._last_rowid = 0
        self._log_md5 = ""  # of the log file as last read or written

    def load(self) -> int:
        """Load the events of the log and the database. Return how many the log lacks."""
        with self._open_transaction() as database:
            log_event_count = self._import_events(database)
            self._check_log_is_pulled(database)
        return len(self.events) - log_event_count

    def record_event(
        self, create_event: Callable[[int], AnnotationEvent] | None = None
    ) -> AnnotationEvent | None:
        """Store and return the event that `create_event` builds from the next sequence number.

        Without `create_event`, only synchronize the log file and the database.
        """
        if create_event or self.events:
            self.initialize_dvc_file()
        with self._open_transaction() as database:
            self._import_events(database)
            self._check_log_is_pulled(database)
            last_number = max((event.sequence_number for event in self.events.values()), default=0)
            event = create_event(last_number + 1) if create_event else None
            new_events = {event.json_line: event} if event else {}
            database.executemany("INSERT INTO steps VALUES (?)", [(line,) for line in new_events])
            if not self.is_log_frozen and (new_events or self._dvc_file.path.exists()):
                content = decisions.serialize_events((self.events | new_events).values())
                self._write_log(database, content)
        self.events |= new_events
        return event

    def initialize_dvc_file(self) -> None:
        """Create the log's .dvc file and commit it to git, unless it exists.

        It is committed for an empty log, so that the model at HEAD still matches its inputs.
        """
        if self._dvc_file.path.exists():
            return
        self.check_can_initialize()
        with self._open_transaction() as database:
            self._import_events(database)
        with self._open_transaction() as database:
            self._write_log(database, decisions.serialize_events([]))
        run_dvc(self.root, "add", "--", DECISIONS_PATH.as_posix())
        self._dvc_file.commit_to_git()

    def check_can_initialize(self) -> None:
        """Raise if the .dvc file has yet to be committed and git has no user identity."""
        if not self._dvc_file.path.exists():
            check_git_identity(self.root)

    def add_log_to_dvc_cache(self) -> None:
        """Run `dvc add` on the log file if it has changed, so that `dvc push` uploads it."""
        md5s = self._dvc_file.read_current_version().md5s
        if md5s and md5s != (self._log_md5,):
            run_dvc(self.root, "add", "--", DECISIONS_PATH.as_posix())

    def _import_events(self, database: sqlite3.Connection) -> int:
        """Import the events that `dvc pull` or other processes have added.

        Return the number of events in the log file if it has changed, and otherwise 0.
        """
        content = self._log_path.read_bytes() if self._log_path.exists() else None
        log_events = []
        if content is None:
            self._log_md5 = ""
        elif _compute_md5(content) != self._log_md5:
            log_events = decisions.parse_events(content, DECISIONS_PATH)
            lines = [(event.json_line,) for event in log_events]
            database.executemany("INSERT OR IGNORE INTO steps VALUES (?)", lines)
            self._register_log_version(database, content)
        query = "SELECT rowid, line FROM steps WHERE rowid > ? ORDER BY rowid"
        for rowid, line in database.execute(query, (self._last_rowid,)).fetchall():
            if line not in self.events:
                self.events[line] = AnnotationEvent.model_validate_json(line)
            self._last_rowid = rowid
        return len(log_events)

    def _check_log_is_pulled(self, database: sqlite3.Connection) -> None:
        """Raise if the .dvc file references a version of the log that `database` has not imported.

        Writing the log would supersede that version's events.
        """
        dvc_file_path = self._dvc_file.relative_path
        for md5 in self._dvc_file.read_current_version().md5s:
            if not database.execute("SELECT 1 FROM versions WHERE md5 = ?", (md5,)).fetchone():
                raise SteadfitError(
                    f"{dvc_file_path} references md5 {md5}, which has not been pulled. Run "
                    f"`dvc pull --force {dvc_file_path}`; local decisions are kept in "
                    f"{self._database_path}."
                )

    def _write_log(self, database: sqlite3.Connection, content: bytes) -> None:
        if _compute_md5(content) != self._log_md5:
            write_bytes(self._log_path, content)
            self._register_log_version(database, content)

    def _register_log_version(self, database: sqlite3.Connection, content: bytes) -> None:
        self._log_md5 = _compute_md5(content)
        database.execute("INSERT OR IGNORE INTO versions VALUES (?)", (self._log_md5,))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction that excludes other processes, and commit it on exit."""
        try:
            self._database_path.parent.mkdir(exist_ok=True)
            connection = sqlite3.connect(
                self._database_path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None
            )
            with closing(connection) as database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("CREATE TABLE IF NOT EXISTS steps (line TEXT UNIQUE)")
                database.execute("CREATE TABLE IF NOT EXISTS versions (md5 TEXT UNIQUE)")
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError, SteadfitError) as error:
            self._last_rowid, self._log_md5 = 0, ""  # the import has been rolled back
            if isinstance(error, SteadfitError):
                raise
            raise SteadfitError(
                f"Cannot write decisions to {self._database_path}: {error}. Check the disk's "
                "free space and permissions. Earlier decisions are intact."
            ) from error


def _get_database_path(root: Path) -> Path:
    """Return a path that is unique to the project at `root`, and common to all git worktrees."""
    output = run_git(root, "rev-parse", "--git-common-dir", "--show-prefix")
    git_directory, project_prefix = os.fsdecode(output).split("\n")[:2]
    return root / git_directory / "steadfit" / f"{quote(project_prefix, safe='')}decisions.sqlite"


def _compute_md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
