"""The figures and chart data that evaluate writes under plots/."""
