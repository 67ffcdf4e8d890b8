"""Runs `dvc repro` and then `steadfit compare` for the page's Train button."""

import subprocess
import sys
import threading
from collections import deque

from steadfit.project.repository import build_dvc_environment
from steadfit.review.session import ReviewSession
from steadfit.runtime.errors import SteadfitError

_MAX_LOG_LINES = 400
_COMMIT_HINT = "\nTo keep this model as the next baseline: git add --all && git commit"


class PipelineRunner:
    """Runs the pipeline in a background thread, one run at a time, and captures its output."""

    def __init__(self, session: ReviewSession) -> None:
        self.session = session
        self.status = "idle"  # or running, finished or failed
        self.log_lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self.comparison = ""
        self._process: subprocess.Popen[str] | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start a run, and freeze the decision log until it ends.

        DVC hashes a stage's dependencies after the stage has run, so they must not change.
        """
        image_set = self.session.image_set
        with image_set.lock:
            if self.status == "running":
                raise SteadfitError("The pipeline is already running. Wait for it to finish.")
            image_set.store.initialize_dvc_file()
            image_set.sync_with_store()
            image_set.store.is_log_frozen = True
            self.status, self.comparison = "running", ""
        self.log_lines.clear()
        self._thread = threading.Thread(target=self._run_pipeline, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Terminate the current subprocess, if any, and join the thread."""
        if self._process and self._thread:
            self._process.terminate()
            self._thread.join(timeout=30)

    def _run_pipeline(self) -> None:
        image_set, status = self.session.image_set, "failed"
        try:
            image_set.store.add_log_to_dvc_cache()
            if self._run_module(self.log_lines, "dvc", "repro"):
                comparison_lines: deque[str] = deque()
                self._run_module(comparison_lines, "steadfit", "compare")
                comparison_lines.append(_COMMIT_HINT)
                self.comparison = "\n".join(comparison_lines).removeprefix("error: ")
                self.session.load_audit_issues()
                status = "finished"
        except SteadfitError as error:
            self.log_lines.append(str(error))
        finally:
            with image_set.lock:
                image_set.store.is_log_frozen = False
                self.status = status
                image_set.sync_with_store()

    def _run_module(self, output_lines: deque[str], *command: str) -> bool:
        """Run `python -m command`, stream its output to `output_lines`, and return its success."""
        with subprocess.Popen(
            [sys.executable, "-u", "-m", *command],
            cwd=self.session.root,
            env=build_dvc_environment() | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as self._process:
            for line in self._process.stdout or ():
                output_lines.append(line.rstrip())
        return self._process.returncode == 0
