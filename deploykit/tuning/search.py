"""Starts from the plain export, and keeps each change that measures better."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deploykit.errors import RunnerError, VerificationError
from deploykit.exporting.exporter import Exporter
from deploykit.progress import step
from deploykit.recipe import STOCK_PRECISIONS, Recipe
from deploykit.runner.bundle import UnsupportedError
from deploykit.trials import Objective, Trial
from deploykit.tuning.changes import Change, promising_changes
from deploykit.tuning.referee import Entrant, Referee

# A challenger must be this good, so that noise does not pass for a gain.
_WINNING_RATIO: dict[Objective, float] = {"instructions": 0.998, "latency": 0.98, "cpu": 0.98}
_WINNING_RATIO_FOR_THREADS = 0.9  # They cost battery, so they have to be worth it.


@dataclass(frozen=True)
class Holder:
    recipe: Recipe
    entrant: Entrant


class Search:
    def __init__(
        self,
        exporter: Exporter,
        referee: Referee,
        objective: Objective,
        threads: Sequence[int],
        deadline: float,
    ) -> None:
        self._exporter, self._referee, self._objective = exporter, referee, objective
        self._threads, self._deadline = threads, deadline
        self._trial_s = 0.0
        self.trials: list[Trial] = []
        self.untried: list[str] = []

    def run(self, start: Recipe) -> tuple[Holder, float | None]:
        """The winner, and its gain over the best stock export. Those are always tried."""
        best = self._try(Change(f"deploykit, {start.precision}", start), None)
        stock = None
        for precision in STOCK_PRECISIONS:
            if start.precision in ("auto", precision):
                change = Change(f"stock, {precision}", Recipe(flow="stock", precision=precision))
                stock = self._try(change, stock) or stock
        best = best and self._improve(best)
        winner = best or stock
        if winner is None:
            raise VerificationError(
                f"No candidate meets the floor: {self.trials[0].problem}",
                "Lower --min-sqnr, or see what `deploykit export` says.",
            )
        gain = None
        if stock:
            gain = 1 / self._referee.compare(winner.entrant, stock.entrant).ratio
            if gain < 1:
                self.trials.append(Trial("the stock export after all", kept=True, ratio=gain))
                winner, gain = stock, 1.0
        for count in self._threads[1:]:
            winner = self._try(Change(f"{count} threads", winner.recipe), winner, count) or winner
        return winner, gain

    @property
    def _out_of_time(self) -> bool:
        return time.monotonic() + self._trial_s > self._deadline

    def _improve(self, best: Holder) -> Holder:
        tried: set[str] = set()
        while True:
            manifest = best.entrant.artifact.manifest
            profile = None if self._out_of_time else self._referee.profile(best.entrant)
            changes = [
                it
                for it in promising_changes(best.recipe, manifest, profile)
                if it.description not in tried
            ]
            if not changes or self._out_of_time:
                self.untried = [change.description for change in changes]
                return best
            tried.add(changes[0].description)
            best = self._try(changes[0], best) or best

    def _try(
        self, change: Change, holder: Holder | None, threads: int | None = None
    ) -> Holder | None:
        """The challenger, if it wins."""
        start = time.monotonic()
        with step(f"Trying {change.description}"):
            trial, entrant = self._measure(change, holder, threads or self._threads[0])
        self._trial_s = (self._trial_s + time.monotonic() - start) / 2
        needed = _WINNING_RATIO_FOR_THREADS if threads else _WINNING_RATIO[self._objective]
        wins = entrant is not None and (trial.ratio is None or trial.ratio < needed)
        self.trials.append(
            replace(trial, kept=wins and (change.recipe.flow != "stock" or bool(threads)))
        )
        return Holder(change.recipe, entrant) if wins and entrant else None

    def _measure(
        self, change: Change, holder: Holder | None, threads: int
    ) -> tuple[Trial, Entrant | None]:
        if change.added_rule and change.added_rule not in self._exporter.rules_used(change.recipe):
            return Trial(change.description, problem="it matches nothing in this model"), None
        try:
            entrant = Entrant(self._exporter.candidate(change.recipe), threads)
            checked = entrant.artifact.manifest.verification
            if checked.problem:
                return Trial(
                    change.description, sqnr_db=checked.sqnr_db, problem=checked.problem
                ), None
            if holder and holder.entrant.key == entrant.key:
                return Trial(change.description, problem="it gives the same program"), None
            outcome = self._referee.compare(entrant, holder.entrant if holder else entrant)
        except (VerificationError, RunnerError, UnsupportedError) as error:
            if isinstance(error, UnsupportedError) and not self.trials:
                raise  # Without the plain export there is nothing to improve on.
            return Trial(change.description, problem=error.message), None
        sqnr = min(checked.sqnr_db, outcome.sqnr_db)
        trial = Trial(
            change.description,
            value=outcome.value,
            ratio=outcome.ratio if holder else None,
            sqnr_db=sqnr,
        )
        if sqnr < self._exporter.options.min_sqnr:
            return replace(trial, problem="it is below the floor on the device"), None
        return trial, entrant
