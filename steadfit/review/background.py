"""Background threads that extract features and refit the probe after each edit."""

import json
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from steadfit.core.io import write_json
from steadfit.review.probe import MetricEstimate
from steadfit.review.session import ReviewSession
from steadfit.runtime.errors import SteadfitError, summarize_error

# Applies to the refits that new features trigger, and not to those that edits trigger.
_MIN_REFIT_INTERVAL_SECONDS = 3
# After this time without an edit, a provisional fit is replaced by the pipeline's.
_IDLE_TIMEOUT_SECONDS = 3


class BackgroundWorker:
    """Runs one thread for feature extraction, and one that refits the probe on request."""

    def __init__(self, session: ReviewSession) -> None:
        self.session = session
        self.features = session.features  # created here, before several threads read it
        self.model_version = 0  # incremented by each refit
        self.fitted_label_version = -1  # `ImageSet.version` at the last final fit on all features
        self.error_message: str | None = None
        self.estimate: MetricEstimate | None = None
        self.history = _EstimateHistory(session)
        self._refit_requested = threading.Event()
        self._is_stopping = False
        self._threads = [
            threading.Thread(target=self._run_and_capture_error, args=(target,), daemon=True)
            for target in (self._extract_features, self._run_refit_loop)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop each thread after its current batch. Only a download can exceed the timeout."""
        self._is_stopping = True
        self.request_refit()
        for thread in self._threads:
            thread.join(timeout=10)

    def request_refit(self) -> None:
        self._refit_requested.set()

    def _run_and_capture_error(self, target: Callable[[], None]) -> None:
        """Call `target`, and store any error for the page. Annotation continues without a model."""
        try:
            target()
        except SteadfitError as error:
            self.error_message = str(error)
        except Exception as error:
            traceback.print_exc()
            self.error_message = f"The model's background thread failed: {summarize_error(error)}"

    def _extract_features(self) -> None:
        start_time = last_request_time = time.monotonic()
        for _ in self.session.extract_features():
            if self._is_stopping:
                return
            now = time.monotonic()
            if now - last_request_time > max(_MIN_REFIT_INTERVAL_SECONDS, (now - start_time) / 4):
                last_request_time = now
                self.request_refit()
        self.request_refit()

    def _run_refit_loop(self) -> None:
        while self._refit_requested.wait() and not self._is_stopping:
            self._refit_requested.clear()
            if not self.features.ready_mask.any():
                continue
            is_provisional = self._refit_probe(allow_provisional=True)
            if is_provisional and not self._refit_requested.wait(_IDLE_TIMEOUT_SECONDS):
                self._refit_probe(allow_provisional=False)

    def _refit_probe(self, allow_provisional: bool) -> bool:
        """Refit the probe and publish its results. Return whether the fit is provisional."""
        label_version, has_all_features = self.session.image_set.version, self.features.is_complete
        self.session.refit_probe(allow_provisional)
        is_provisional = self.session.probe is not None and self.session.probe.is_provisional
        self._update_estimate(has_all_features)
        self.session.list_issues()  # fills the cache, so that no request blocks on it
        self.model_version += 1
        if has_all_features and not is_provisional:
            self.fitted_label_version = label_version
        return is_provisional

    def _update_estimate(self, has_all_features: bool) -> None:
        """Publish the probe's estimate, unless over 10% of the labeled images await features."""
        probe = self.session.probe
        labeled_count = sum(state.is_labeled for state in self.session.image_set.label_states)
        estimate = probe.estimate if probe else None
        if estimate and not has_all_features and estimate.labeled_count < 0.9 * labeled_count:
            estimate = None
        if estimate:
            self.history.add_estimate(estimate)
        self.estimate = estimate


class _EstimateHistory:
    """The learning curve in the sidebar. It is display-only, so I/O errors are ignored."""

    def __init__(self, session: ReviewSession) -> None:
        self._path = session.root / "runs/review.json"
        self._dataset_key = [str(session.params.data.source), session.image_set.task]
        self.estimates: list[MetricEstimate] = []
        with suppress(OSError, ValueError, TypeError):
            dataset_key, rows = json.loads(self._path.read_bytes())
            if dataset_key == self._dataset_key:
                self.estimates = [MetricEstimate(*row) for row in rows]

    def add_estimate(self, estimate: MetricEstimate) -> None:
        """Append `estimate`, and thin the earlier points to one per 2% increase in labels."""
        points = [point for point in self.estimates if point.labeled_count < estimate.labeled_count]
        if len(points) > 1 and points[-1].labeled_count < 1.02 * points[-2].labeled_count:
            points.pop()
        self.estimates = [*points, estimate]
        with suppress(SteadfitError):
            write_json(self._path, [self._dataset_key, self.estimates])
