"""Works out the budgets of one row from those of its model, its project and its target."""

from collections.abc import Mapping

from deploykit.bench.subject import Subject
from deploykit.formats.config.target import GENERATION_BUDGETS, Budgets, Target
from deploykit.workflows.models import ModelRequest
from deploykit.workflows.project import target_name


def budgets_for(model: ModelRequest, target: Target, subject: Subject) -> Budgets:
    """The most specific budget applies, so the layers go from general to specific."""
    if subject.role != "subject":  # What is there only for comparison has no budgets.
        return Budgets()

    def layered(general: Budgets, by_target: Mapping[str, Budgets], base: Budgets) -> Budgets:
        specific = {target_name(name): limits for name, limits in by_target.items()}
        return specific.get(target.name.lower(), Budgets()).over(general.over(base))

    config, elsewhere = model.config, _judged_elsewhere(subject)
    budgets = model.project.budgets.over(target.budgets)
    budgets = layered(config.budgets, config.target_budgets, budgets)
    budgets = budgets.model_copy(update=dict.fromkeys(elsewhere))
    for own in (
        config.method_budgets.get(subject.method),
        config.input_budgets.get(subject.inputs.name or ""),
    ):
        budgets = layered(own, own.target_budgets, budgets) if own else budgets
    if model.exports:
        return budgets
    kept = {name: getattr(budgets, name) for name in elsewhere}
    return _with_floors(model, budgets).model_copy(update=kept)


def _judged_elsewhere(subject: Subject) -> list[str]:
    """The budgets of a whole model that do not apply to this method, but to its other rows."""
    part = subject.part
    if part is None or part.is_workload:
        return []
    names = list(GENERATION_BUDGETS) if part.workload.driven else []
    return names if part.has_outputs else [*names, "min_sqnr_db"]


def _with_floors(model: ModelRequest, budgets: Budgets) -> Budgets:
    """It is too late to export for a floor, but the floor can still be judged as a budget."""
    given = model.options[0].given
    drops = [each for each in (given.get("max_drop"), budgets.max_drop) if each is not None]
    floors = [each for each in (given.get("min_sqnr"), budgets.min_sqnr_db) if each is not None]
    own = Budgets(max_drop=min(drops, default=None), min_sqnr_db=max(floors, default=None))
    return own.over(budgets)
