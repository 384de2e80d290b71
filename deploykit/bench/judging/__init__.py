"""From measurements to verdicts: statistics, baselines and budgets."""
