"""Other searchers, with 4 start-up trials.

A proposal moves to the nearest untried row, and a failure scores 0.
"""

import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
from measure import TRIALS


class Grid:
    """A task's rows as the rank of each setting's value."""

    def __init__(self, task):
        self.speeds = np.array([result.speed or 0.0 for result in task.results])
        columns = {
            d.name: [point.get(d.name) for point in task.points] for d in task.space.dimensions
        }
        ranks = {
            name: np.unique(column, return_inverse=True)[1] for name, column in columns.items()
        }
        self.tops = {name: int(column.max()) for name, column in ranks.items() if column.max()}
        self.ranks = np.column_stack([ranks[name] for name in self.tops])
        self.tried = []

    @property
    def goes_on(self):
        return len(self.tried) < min(TRIALS, len(self.speeds))

    def take(self, proposal):
        """The settings of the row that was tried, and its speed."""
        distance = (
            ((self.ranks - [proposal[n] for n in self.tops]) / list(self.tops.values())) ** 2
        ).sum(axis=1)
        distance[self.tried] = np.inf
        self.tried.append(row := int(distance.argmin()))
        return dict(zip(self.tops, map(int, self.ranks[row]), strict=True)), float(self.speeds[row])


def random(task, seed):
    return list(np.random.default_rng(seed).permutation(len(task.points))[:TRIALS])


def _optuna(task, sampler, seed):
    import optuna

    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(logging.ERROR)
    grid = Grid(task)
    ranges = {name: optuna.distributions.IntDistribution(0, top) for name, top in grid.tops.items()}
    sampler = getattr(optuna.samplers, sampler)(seed=seed, n_startup_trials=4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    while grid.goes_on:
        trial = study.ask(ranges)
        settings, speed = grid.take(trial.params)
        study.tell(
            trial, state=optuna.trial.TrialState.FAIL
        )  # it learns of the row that really ran
        study.add_trial(
            optuna.trial.create_trial(params=settings, distributions=ranges, value=speed)
        )
    return grid.tried


def optuna_tpe(task, seed):
    return _optuna(task, "TPESampler", seed)


def optuna_gp(task, seed):
    return _optuna(task, "GPSampler", seed)


def smac3(task, seed):
    from ConfigSpace import Configuration, ConfigurationSpace
    from smac import HyperparameterOptimizationFacade as Facade
    from smac import Scenario
    from smac.acquisition.maximizer import AbstractAcquisitionMaximizer
    from smac.runhistory import TrialValue

    warnings.simplefilter("ignore")
    grid = Grid(task)
    space = ConfigurationSpace({name: (0, top) for name, top in grid.tops.items()}, seed=seed)
    rows = [
        Configuration(space, dict(zip(grid.tops, map(int, ranks), strict=True)))
        for ranks in grid.ranks
    ]

    class EveryRow(AbstractAcquisitionMaximizer):
        """Exact, in place of its local search."""

        def _maximize(self, previous_configs, n_points):
            untried = [row for index, row in enumerate(rows) if index not in grid.tried]
            return self._sort_by_acquisition_value(untried)[:50]

    with tempfile.TemporaryDirectory() as folder:
        scenario = Scenario(
            space, deterministic=True, n_trials=TRIALS, seed=seed, output_directory=Path(folder)
        )
        model = Facade.get_model(scenario)
        model._rf_opts |= {
            "n_jobs": 1,
            "max_leaf_nodes": None,
        }  # the same forest, without waiting and allocating
        search = Facade(
            scenario,
            model=model,
            initial_design=Facade.get_initial_design(scenario, n_configs=4),
            config_selector=Facade.get_config_selector(scenario, retrain_after=1),
            acquisition_maximizer=EveryRow(space, seed=seed),
            logging_level=logging.ERROR,
        )
        while grid.goes_on:
            trial = search.ask()
            search.tell(trial, TrialValue(cost=-grid.take(trial.config)[1]), save=False)
    return grid.tried


PEERS = {"random": random, "Optuna TPE": optuna_tpe, "Optuna GP": optuna_gp, "SMAC3": smac3}
