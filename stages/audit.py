"""Find duplicates, leaks between splits, and label errors."""

from pathlib import Path

from steadfit.core import stage
from steadfit.core.io import write_csv, write_json
from steadfit.core.params import Params
from steadfit.evaluation.audit import AUDIT_COLUMNS, CONFLICT_COLUMNS, run_audit
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.features import load_near_duplicates
from steadfit.runtime.migrations import to_stored_record

PREPARED_DIRECTORY = Path("data/prepared")
FEATURES_DIRECTORY = Path("models/features")
LOGITS_PATH = Path("reports/logits.npz")


def main(_: Params) -> None:
    results = EvaluationResults.load(PREPARED_DIRECTORY, FEATURES_DIRECTORY, LOGITS_PATH)
    near_duplicates = load_near_duplicates(FEATURES_DIRECTORY, list(results.split_data.values()))
    findings = run_audit(results, near_duplicates)

    write_json(Path("reports/findings.json"), to_stored_record(findings))
    write_csv(Path("reports/audit.csv"), AUDIT_COLUMNS, findings.build_audit_rows(results))
    write_csv(Path("reports/conflicts.csv"), CONFLICT_COLUMNS, findings.iter_conflict_rows(results))
    metrics = findings.compute_metrics(results)
    write_json(Path("metrics/audit.json"), metrics)
    for name, value in metrics.items():
        text = f"{value:,}" if isinstance(value, int) else results.task.metric.format_value(value)
        print(f"{name.replace('_', ' ')}: {text}")
    if findings.warning:
        print(findings.warning)


if __name__ == "__main__":
    stage.run_stage(main, __file__)
