"""Making a run's plan in a child of the fork server, so that the command never imports torch."""

from msgspec.structs import replace

from tailrace.cluster.launch.local import ForkServer
from tailrace.core.plan import PlanRequest, PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.sources import Sources
from tailrace.models.hub import find_weights, is_unmerged
from tailrace.planning.fingerprints import with_fingerprints
from tailrace.planning.preflight import check_quickly

TIMEOUT_S = 3600.0


def run_planner(fork_server: ForkServer, request: PlanRequest) -> RunPlan:
    """Checks the model and the prompts, and returns the plan. It loads no weights."""
    return fork_server.run("planner", request, RunPlan, TIMEOUT_S)


def runnable_plan(fork_server: ForkServer, request: PlanRequest) -> tuple[RunPlan, Sources]:
    """The plan, with its weights fetched and its files fingerprinted; and the user's code."""
    plan = run_planner(fork_server, request).map(lambda each: _with_weights(fork_server, each))
    return with_fingerprints(plan, reward_models=request.scores or not request.remote)


def engine_plan(fork_server: ForkServer, recipe: Recipe, scores: bool) -> tuple[RunPlan, Sources]:
    """A `runnable_plan` for an engine without a trainer, and with reward models if it `scores`."""
    folder = str(check_quickly(recipe))
    request = PlanRequest(recipe, folder, thorough=False, remote=True, scores=scores)
    return runnable_plan(fork_server, request)


def _with_weights(fork_server: ForkServer, plan: PolicyPlan) -> PolicyPlan:
    folder = find_weights(plan.recipe.model.name)
    if is_unmerged(folder):
        fork_server.run("merger", str(folder), bool, TIMEOUT_S)
    return replace(plan, model=replace(plan.model, folder=str(folder)))
