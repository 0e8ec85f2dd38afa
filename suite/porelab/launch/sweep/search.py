"""The queue of a hyperparameter search: Optuna samples the trials, and Tune's ASHA scheduler stops them early.

Both are rebuilt from the store at every start, so a search resumes without a snapshot of either.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from ray.tune.schedulers import ASHAScheduler

from porelab.core.files import write_atomically
from porelab.core.jobs import Range, Search, Trial
from porelab.core.kind_registry import KINDS
from porelab.core.runs import Run, make_run
from porelab.core.specs.base import Spec
from porelab.core.storage.store import Progress, Store
from porelab.core.storage.table_loading import read_table
from porelab.launch.sweep.run_queue import RunQueue


class SearchQueue(RunQueue):
    """Samples the trials of `search` on demand, after replaying those in `store`. `failed_run_ids` are not retried."""

    def __init__(self, store: Store, search: Search, failed_run_ids: Collection[str]) -> None:
        super().__init__(store, [])
        self.search = search
        self.failed_run_ids = set(failed_run_ids)
        kind_entry = KINDS[search.median_run.spec.kind]
        assert kind_entry.search
        self.spec_class = kind_entry.spec_class
        settings = search.settings
        base_spec = self.spec_class.model_validate(search.base)
        self.max_steps: int = getattr(base_spec, kind_entry.search.budget_key)
        previous_trials = search.load_trials(store)
        # The seed includes the trial count; otherwise a resumed search would sample its first trials again.
        sampler = optuna.samplers.TPESampler(
            seed=(base_spec.seed * 10_007 + len(previous_trials)) % 2**32, constant_liar=True
        )
        self.study = optuna.create_study(direction="maximize" if settings.is_maximized else "minimize", sampler=sampler)
        self.space = {key: _build_distribution(self.spec_class, key, domain) for key, domain in settings.space.items()}
        self.asha: Any = ASHAScheduler(
            "step",
            settings.metric,
            "max" if settings.is_maximized else "min",
            max_t=self.max_steps,
            grace_period=min(settings.grace_epochs, self.max_steps),
            reduction_factor=settings.reduction,
        )
        self.open_trials: dict[str, list[optuna.Trial]] = defaultdict(list)
        self.registered_run_ids: set[str] = set()
        for trial in previous_trials:
            self.study.enqueue_trial(trial.choices)
            self._register_trial(trial.run, self.study.ask(self.space))

    def claim_next_run(self, try_claim: Callable[[Run], bool]) -> Run | None:
        while (
            not (run := super().claim_next_run(try_claim))
            and len(self.study.get_trials(False)) < self.search.settings.trials
        ):
            optuna_trial = self.study.ask(self.space)
            spec = self.spec_class.model_validate(self.search.base | optuna_trial.params)
            trial = Trial(
                run=make_run(spec, self.search.sources, search_id=self.search.id), choices=optuna_trial.params
            )
            write_atomically(
                self.search.get_directory(self.store) / f"trial-{optuna_trial.number:05}.json", trial.model_dump_json()
            )
            self._register_trial(trial.run, optuna_trial)
        return run

    def should_stop(self, run: Run, progress: Progress) -> bool:
        value = progress.scores.get(self.search.settings.metric)
        return value is not None and self._report_to_asha(run, progress.step, value) and progress.step < progress.steps

    def record_run_end(self, run: Run) -> None:
        scores = self._read_validation_scores(run) if self.store.get_run_directory(run.id).is_done else {}
        if not scores:
            self.failed_run_ids.add(run.id)
        best_score = (max if self.search.settings.is_maximized else min)(scores.values(), default=0.0)
        for optuna_trial in self.open_trials.pop(run.id, []):
            if len(scores) == self.max_steps:
                self.study.tell(optuna_trial, best_score)
            elif scores:
                optuna_trial.report(best_score, max(scores))
                self.study.tell(optuna_trial, state=TrialState.PRUNED)
            else:
                self.study.tell(optuna_trial, state=TrialState.FAIL)

    def _register_trial(self, run: Run, optuna_trial: optuna.Trial) -> None:
        self.open_trials[run.id].append(optuna_trial)
        if run.id not in self.registered_run_ids:
            self.registered_run_ids.add(run.id)
            self.asha.on_trial_add(None, SimpleNamespace(trial_id=run.id))
            for step, value in self._read_validation_scores(run).items():
                self._report_to_asha(run, step, value)
        if self.store.get_run_directory(run.id).is_done or run.id in self.failed_run_ids:
            self.record_run_end(run)
        elif len(self.open_trials[run.id]) == 1:
            self.pending_runs.append(run)

    def _report_to_asha(self, run: Run, step: int, value: float) -> bool:
        """Report the score `value` of `run` at `step`, and return whether ASHA stops the run."""
        # ASHA identifies a trial by its run id, which, unlike Tune's trial id, is stable across restarts.
        result = {"step": step, self.search.settings.metric: value}
        return bool(self.asha.on_trial_result(None, SimpleNamespace(trial_id=run.id), result) == ASHAScheduler.STOP)

    def _read_validation_scores(self, run: Run) -> dict[int, float]:
        if not self.store.get_run_directory(run.id).get_table_path("history").exists():
            return {}
        metric = self.search.settings.metric
        rows = read_table(self.store, "history", [run.id]).to_pylist()
        return {row["step"]: row["value"] for row in rows if (row["split"], row["metric"]) == ("val", metric)}


def _build_distribution(spec_class: type[Spec], key: str, domain: Range | list[Any]) -> BaseDistribution:
    if not isinstance(domain, Range):
        return CategoricalDistribution(domain)
    # Use the type of the setting, not of the bounds: `{ low = 0, high = 1 }` for a fraction is a continuous range.
    if isinstance(getattr(spec_class.model_validate({key: domain.high}), key), int):
        return IntDistribution(int(domain.low), int(domain.high), log=domain.log)
    return FloatDistribution(domain.low, domain.high, log=domain.log)
