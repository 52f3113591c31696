"""Runs plans on the cluster that their settings name, or else on this machine."""

from collections.abc import Iterator, Sequence

from cale_bench.runner.pipeline import run_plans
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.scoring import ScorerManager
from cale_bench.store.run import Run


def run_tables(plans: Sequence[GridPlan]) -> Iterator[list[Run]]:
    """Yield each table's runs when it is complete. All scorers are checked before the first one starts."""
    scorer_manager = fetch_scorers_and_submit(plans)
    for table in run_plans(plans, scorer_manager):
        yield [run for _, runs in table for run in runs]
    scorer_manager.raise_failures()


def fetch_scorers_and_submit(plans: Sequence[GridPlan]) -> ScorerManager:
    """Fetch the scorers, and complete the plans that have a cluster. `run_plans` then only reads those."""
    scorer_manager = ScorerManager(plans[0].grid.settings.device)
    for plan in plans:
        scorer_manager.fetch_scorers(plan.grid.dataset.value, plan.grid.settings.data_path)
    if cluster_plans := [plan for plan in plans if plan.grid.cluster]:
        from cale_bench.cluster.pipeline import run_plans_on_cluster

        run_plans_on_cluster(cluster_plans, scorer_manager)
    return scorer_manager
