"""Starts from the plain export, and keeps each change that measures better."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from deploykit.devices.runner.bundle import Bundle, UnsupportedError
from deploykit.exporting.exporter import Exporter
from deploykit.formats.number_format import AUTO, STOCK_FORMATS
from deploykit.formats.recipe import Recipe
from deploykit.formats.trials import COUNTED, Objective, Trial
from deploykit.support.accuracy import MAX_SQNR_DB
from deploykit.support.errors import DeviceTimeoutError, RunnerError, VerificationError
from deploykit.support.progress import step
from deploykit.workflows.tuning.changes import Change, promising_changes
from deploykit.workflows.tuning.referee import Candidate, Referee

# A challenger must be this good, so that noise does not pass for a gain.
_WINNING_RATIO_FOR_COUNTS, _WINNING_RATIO_FOR_TIMES = 0.998, 0.98
_WINNING_RATIO_FOR_THREADS = 0.9  # They cost battery, so they have to be worth it.


@dataclass
class Search:
    exporter: Exporter
    bundle: Bundle
    referee: Referee
    objective: Objective
    threads: Sequence[int]
    deadline: float
    trials: list[Trial] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    _trial_s: float = 0.0
    _timeout: DeviceTimeoutError | None = None

    def run(self, start: Recipe) -> tuple[Candidate, float | None]:
        """Returns the winner, and its gain over the best stock export, which is always tried."""
        best, stock = self._try(Change(f"deploykit, {start.precision}", start), None), None
        for precision in STOCK_FORMATS:
            if start.precision in (AUTO, precision):
                change = Change(f"stock, {precision}", Recipe(flow="stock", precision=precision))
                stock = self._try(change, stock) or stock
        if not (winner := self._improve(best) if best else stock):
            raise self._timeout or VerificationError(
                f"No candidate meets the floor: {self.trials[0].problem}",
                "Lower --min-sqnr, or see what `deploykit export` says.",
            )
        gain = 1 / self.referee.compare(winner, stock).ratio if stock else None
        if stock and gain and gain < 1 and not self.referee.is_false_economy(stock, winner):
            self.trials.append(Trial("the stock export after all", kept=True, ratio=gain))
            winner, gain = stock, 1.0
        for count in self.threads[1:]:
            winner = self._try(Change(f"{count} threads", winner.recipe), winner, count) or winner
        return winner, gain

    @property
    def _out_of_time(self) -> bool:
        return time.monotonic() + self._trial_s > self.deadline

    def _improve(self, best: Candidate) -> Candidate:
        tried: set[str] = set()
        while True:
            profile = {} if self._out_of_time else self.referee.profile(best)
            changes = promising_changes(best.recipe, best.artifact, profile)
            changes = [change for change in changes if change.description not in tried]
            if not changes or self._out_of_time:
                self.untried = [change.description for change in changes]
                return best
            tried.add(changes[0].description)
            best = self._try(changes[0], best) or best

    def _try(self, change: Change, best: Candidate | None, threads: int = 0) -> Candidate | None:
        """Returns the changed candidate if it beats `best`."""
        start, challenger = time.monotonic(), None
        try:
            with step(f"Trying {change.description}"):
                trial, challenger = self._measure(change, best, threads or self.threads[0])
        except (VerificationError, RunnerError, UnsupportedError, DeviceTimeoutError) as error:
            if isinstance(error, UnsupportedError) and not self.trials:
                raise  # Without the plain export there is nothing to improve on.
            self._timeout = error if isinstance(error, DeviceTimeoutError) else self._timeout
            trial = Trial(change.description, problem=error.message)
        self._trial_s = (self._trial_s + time.monotonic() - start) / 2
        usual = _WINNING_RATIO_FOR_COUNTS if self.objective in COUNTED else _WINNING_RATIO_FOR_TIMES
        needed = _WINNING_RATIO_FOR_THREADS if threads else usual
        wins = trial.problem is None and (trial.ratio is None or trial.ratio < needed)
        if wins and challenger and (problem := self._objection(challenger, best)):
            trial, wins = replace(trial, problem=problem), False
        kept = wins and (change.recipe.flow != "stock" or bool(threads))
        self.trials.append(replace(trial, kept=kept))
        return challenger if wins else None

    def _objection(self, challenger: Candidate, best: Candidate | None) -> str | None:
        """evaluate() is slow, so only a candidate that would win is asked for its metric."""
        is_own = challenger.recipe.flow != "stock"
        if is_own and best and self.referee.is_false_economy(challenger, best):
            return "it takes more estimated cycles"
        return self.exporter.objection(challenger.artifact)

    def _exported(self, change: Change, threads: int) -> Candidate:
        """Only the first search runs evaluate(). The others aim as high as it had to."""
        recipe, is_first = change.recipe, not self.trials
        artifact = self.exporter.candidate(recipe, keeps_metric=is_first)
        if is_first and (plan := artifact.recipe().plan) and plan.extra_db != 0:
            extra_db = MAX_SQNR_DB if plan.extra_db is None else plan.extra_db
            recipe = recipe.but(
                plan_sqnr=(recipe.plan_sqnr or self.exporter.options.min_sqnr) + extra_db
            )
        return Candidate(recipe, artifact, threads)

    def _measure(
        self, change: Change, best: Candidate | None, threads: int
    ) -> tuple[Trial, Candidate | None]:
        name = change.description
        if change.added_rule and change.added_rule not in self.exporter.rules_used(change.recipe):
            return Trial(name, problem="it matches nothing in this model"), None
        is_same = best and best.recipe == change.recipe
        challenger = (
            replace(best, threads=threads) if best and is_same else self._exported(change, threads)
        )
        checked = challenger.artifact.manifest.verification
        if checked.problem:
            return Trial(name, sqnr_db=checked.sqnr_db, problem=checked.problem), None
        if best and best.key == challenger.key:
            return Trial(name, problem="it gives the same program"), None
        self.bundle.require_job("it", self.referee.subject(challenger).job())
        score = self.referee.compare(challenger, best or challenger)
        sqnr = min(checked.sqnr_db, score.sqnr_db)
        trial = Trial(name, value=score.value, ratio=score.ratio if best else None, sqnr_db=sqnr)
        if score.sqnr_db < (checked.min_sqnr_db or 0):
            trial = replace(trial, problem="it is below the floor on the device")
        # An export for timing only was fitted to the input that its SQNR is taken on.
        return replace(trial, sqnr_db=None) if checked.timing_only else trial, challenger
