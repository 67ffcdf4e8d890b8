"""Render the results, the audit and the model's metadata as one self-contained HTML page."""

from pathlib import Path

from safetensors.numpy import load_file

from steadfit.core import stage
from steadfit.core.io import read_json, read_record, write_bytes
from steadfit.core.params import Params
from steadfit.evaluation.audit import AuditFindings
from steadfit.evaluation.report.page import render_report
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.model import read_model_metadata

PLOT_NAMES = ("curves", "confusion", "reliability")
REPORT_PATH = Path("reports/report.html")


def main(_: Params) -> None:
    results = EvaluationResults.load(
        Path("data/prepared"),
        Path("models/features"),
        Path("reports/logits.npz"),
        verify_checksums=False,
    )
    findings = read_record(AuditFindings, Path("reports/findings.json"))
    test_metrics = read_json(Path("metrics/evaluate.json")).get("test", {})
    page = render_report(
        results,
        findings,
        metadata=read_model_metadata(Path("models/model.safetensors")),
        plot_paths={name: Path(f"plots/{name}.png") for name in PLOT_NAMES},
        heatmaps=read_json(Path("reports/heat.json")),
        has_ood_detector=bool(load_file(Path("models/familiarity.safetensors"))),
        test_ood_fraction=test_metrics.get("unfamiliar"),
    )
    write_bytes(REPORT_PATH, page.encode(errors="replace"))
    primary_scores = findings.get_leak_free_primary_result(results).scores
    print(f"On {results.primary_split}: {primary_scores.format_summary_with_costs()}")
    print(f"Open {REPORT_PATH} in a browser.")


if __name__ == "__main__":
    stage.run_stage(main, __file__)
