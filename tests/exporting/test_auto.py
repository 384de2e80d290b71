"""`auto` may choose any mix of formats, so no fixed precision should beat it."""

import pytest

from deploykit.exporting.api import open_exporter
from deploykit.exporting.search.trials import Budget
from deploykit.exporting.trial import Trials
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import load_target
from deploykit.formats.recipe import Recipe
from tests.support.user_models import USER_MODELS

# These bring their own formats, or are refused.
UNPLANNED = ("pt2e_", "torchao_", "eager_", "encode_and_decode")
PATHS = [path for path in sorted(USER_MODELS.glob("*.py")) if not path.name.startswith(UNPLANNED)]


class PlannedError(BaseException):
    """Ends an export before the slow lowering. It is no Exception, so no plainer plan is tried."""


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_auto_is_never_estimated_above_a_fixed_precision(path, monkeypatch):
    costs = {}

    def stop_at_the_plan(trials, plans, *_, **__):
        (plan,) = plans.values()
        planner, kernels = plan.summarize.args[1], plan.summarize.args[0]
        # Its cost includes the penalties that keep a named precision even where that is slower.
        raise PlannedError(plan.cost - sum(planner._penalty_of(*it) for it in kernels.of.items()))

    monkeypatch.setattr(Trials, "run", stop_at_the_plan)
    options = ExportOptions(cache=False)
    with open_exporter(ModelSource.parse(path), load_target("arm64-dotprod"), options) as exporter:
        for precision in ("auto", "int8", "int8-dynamic", "fp16"):
            with pytest.raises(PlannedError) as planned:
                exporter.candidate(Recipe(precision=precision))
            costs[precision] = planned.value.args[0]
    # The search gives up a gain below its tolerance, and pays as much again for a safer plan.
    assert costs["auto"] <= min(costs.values()) * (1 + Budget.tolerance) / (1 - Budget.tolerance), (
        costs
    )
