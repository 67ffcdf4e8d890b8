"""The per-image metrics, under the names that training curves and comparisons store."""

from typing import NamedTuple

from steadfit.runtime.postprocess import format_number


class Metric(NamedTuple):
    """A per-image metric's name, direction and display format."""

    name: str
    title: str
    is_ratio: bool  # in [0, 1], and higher is better; otherwise an error in the target's units
    significance_test: str = "Paired permutation test"  # the test that compares two runs

    @property
    def sign(self) -> int:
        """1 if higher is better, else -1."""
        return 1 if self.is_ratio else -1

    def format_value(self, value: float) -> str:
        return f"{value:.2%}" if self.is_ratio else format_number(value)

    def format_difference(self, difference: float) -> str:
        """Format `difference` with its sign, in percentage points for a ratio."""
        if self.is_ratio:
            return f"{difference * 100:+.2f}"
        return ("-" if difference < 0 else "+") + format_number(abs(difference), 3)


ACCURACY = Metric("accuracy", "accuracy", True, "Exact McNemar test")
F1 = Metric("f1", "F1 per image", True)
MAE = Metric("mae", "MAE", False)
COST = Metric("cost", "cost", False)  # under miss_cost
PER_IMAGE_METRICS = ACCURACY, F1, MAE


def round_metric(value: float) -> float:
    """Round `value` for a results file, keeping six significant digits even if it is tiny."""
    return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")
