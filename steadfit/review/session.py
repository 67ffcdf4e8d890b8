"""The state of one `steadfit review` process: the images, their features and the current probe."""

import operator
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import compress
from pathlib import Path

from steadfit.core.params import Params, load_params, resolve_auto
from steadfit.core.processes import count_physical_cores
from steadfit.data.decisions import apply_label_states, scan_source_images
from steadfit.data.decoding import ImageDecoder
from steadfit.data.groups import compute_group_ids
from steadfit.data.labels import resolve_task_name
from steadfit.data.labels.cleaning import apply_group_pattern
from steadfit.data.manifest import Manifest
from steadfit.data.planning import DatasetPlan, plan_dataset, sort_and_merge_samples
from steadfit.data.sources import open_source
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.data.validation.trainability import validate_for_review
from steadfit.review.features import ReviewFeatures
from steadfit.review.image_set import ImageSet
from steadfit.review.issues import AuditIssues, ReviewIssue, find_review_issues
from steadfit.review.probe import ProbeSnapshot, fit_review_probe
from steadfit.review.sampling import QueueItem, SimilarityIndex, sample_queue_items
from steadfit.review.store import DecisionStore
from steadfit.runtime.errors import SteadfitError, format_sample, pluralize

MIN_LABELS_FOR_PROBE = 4


class ReviewSession:
    """Holds an `ImageSet` and all that is derived from it. `notes` are warnings for the user."""

    def __init__(
        self, root: Path, params: Params, manifest: Manifest, image_set: ImageSet, notes: list[str]
    ) -> None:
        self.root, self.params, self.manifest = root, params, manifest
        self.image_set, self.notes = image_set, notes
        self.probe: ProbeSnapshot | None = None
        self.probe_error: str | None = None  # why the current labels allow no probe
        self.similarity_index: SimilarityIndex | None = None
        # The inputs and the result of the last `find_review_issues` call.
        self._issue_cache: tuple[tuple[object, ...], list[ReviewIssue]] = (None,), []
        self.load_audit_issues()

    @cached_property
    def features(self) -> ReviewFeatures:
        """The features from the backbone that the pipeline selects for the labels at first use."""
        entries, plan = self.image_set.entries, None
        with suppress(SteadfitError):  # `refit_probe` reports it
            plan = self._plan_dataset([True] * len(entries))
        unlabeled_count = len(self.image_set.list_unlabeled_rows())
        return ReviewFeatures(self.root, self.params, entries, plan, unlabeled_count)

    @cached_property
    def group_ids(self) -> list[int]:
        """The group id of each row, labeled or not, by which sampling avoids redundant images."""
        scanned_samples = [(entry.sample, entry.image_info) for entry in self.image_set.entries]
        return compute_group_ids(scanned_samples, strata=[0] * len(scanned_samples))

    def load_audit_issues(self) -> None:
        self.audit_issues = AuditIssues.load(self.root / "reports/audit.csv", self.image_set)

    def extract_features(self) -> Iterator[None]:
        """Extract features, labeled images first, in random order. Yield after each batch."""
        label_states, random_values = self.image_set.label_states, self.image_set.random_values
        # Sort by the low bits of each random value, because the high bits select the holdout.
        sort_keys = [
            (not state.is_labeled, random_value * 2**16 % 1)
            for state, random_value in zip(label_states, random_values, strict=True)
        ]
        return self.features.extract_rows(sorted(range(len(sort_keys)), key=sort_keys.__getitem__))

    def refit_probe(self, allow_provisional: bool = False) -> None:
        """Refit the probe on the current labels. Rebuild the similarity index if it is stale.

        With `allow_provisional`, a fit on many labels reuses the last fit's penalty.
        """
        index = self.similarity_index
        if index is None or index.ready_mask.sum() < self.features.ready_count:
            self.similarity_index = SimilarityIndex(self.features)
        last_penalty = None
        if self.probe and allow_provisional:
            last_penalty = self.probe.metadata.params["penalty"]
        try:
            plan = self._plan_dataset(self.features.ready_mask.tolist())
            self.probe = (
                fit_review_probe(plan, self.features, self.params, last_penalty) if plan else None
            )
            self.probe_error = None
        except SteadfitError as error:
            self.probe, self.probe_error = None, str(error)

    def _plan_dataset(self, row_mask: Sequence[bool]) -> DatasetPlan | None:
        """Return extract's plan for the images in `row_mask`, or None if too few have labels."""
        image_set, params = self.image_set, self.params.data
        with image_set.lock:
            decisions, label_states = image_set.decisions, image_set.label_states
        image_states = list(compress(zip(image_set.entries, label_states, strict=True), row_mask))
        train_labels = [
            state.label
            for entry, state in image_states
            if state.is_labeled and entry.sample.split not in HELD_OUT_SPLITS
        ]
        if len(train_labels) < MIN_LABELS_FOR_PROBE or len(set(train_labels)) < 2:
            return None
        annotated = apply_label_states(self.manifest, image_states, decisions, params)
        info_by_id = {entry.sample.id: entry.image_info for entry, _ in image_states}
        manifest = annotated.manifest
        scanned_samples = [(sample, info_by_id[sample.id]) for sample in manifest.labeled_samples]
        return plan_dataset(
            annotated, sort_and_merge_samples(scanned_samples, manifest, params), params
        )

    def sample_next_images(self, count: int, skipped_rows: Container[int] = ()) -> list[QueueItem]:
        """Return up to `count` images to label next, excluding `skipped_rows`."""
        probe = self.probe
        group_ids = self.group_ids if probe else []
        return sample_queue_items(
            count, self.image_set, group_ids, probe, self.similarity_index, skipped_rows
        )

    def list_issues(self) -> list[ReviewIssue]:
        """Return the open issues. The page polls this, so it is cached until an input changes."""
        inputs = self.image_set.label_states, self.probe, self.audit_issues
        cached_inputs, issues = self._issue_cache
        if any(map(operator.is_not, inputs, cached_inputs)):
            issues = find_review_issues(self.image_set, self.probe, self.audit_issues)
            self._issue_cache = inputs, issues
        return issues


@contextmanager
def open_review_session(root: Path) -> Iterator[ReviewSession]:
    """Open a session for the project at `root`, which must be the working directory.

    The source's images are readable only until the context exits.
    """
    params = load_params(root / "params.yaml")
    store = DecisionStore(root)
    notes = []
    if restored_count := store.load():
        notes.append(
            f"Restored {pluralize(restored_count, 'review edit')} that this checkout lacked."
        )
    with open_source(params.data, validate_for_review) as manifest:
        if params.data.group and not any(sample.group for sample in manifest.samples):
            manifest = apply_group_pattern(manifest, params.data.group)  # no image has a label
        worker_count = resolve_auto(params.num_workers, count_physical_cores())
        decoder = ImageDecoder(worker_count, root / "runs/decoded")
        entries, decode_errors = scan_source_images(manifest, params.data, decoder)
        if not entries:
            raise SteadfitError(f"data.source {params.data.source} contains no readable image.")
        if decode_errors:
            notes.append(
                f"{pluralize(len(decode_errors), 'image')} cannot be read "
                f"({format_sample(list(decode_errors))})."
            )
        image_set = ImageSet(entries, resolve_task_name(params.data), manifest.class_order, store)
        image_set.sync_with_store()
        yield ReviewSession(root, params, manifest, image_set, notes)
