"""A driver that has `RayLauncher` place a plan on GPUs that Ray only counts.

It prints the node and the GPUs that each role would get, and starts none of them.
"""

import json
import sys
from pathlib import Path

import msgspec

from tailrace.cluster.launch.ray import RayLauncher, attached
from tailrace.cluster.supervisor import _role_ids
from tailrace.core.plan import Launch, RunPlan
from tailrace.core.roles import ROLES


class NoCoordinator:
    def start(self, *_):
        pass


def places(launcher, run):
    for _ in launcher.place_ranks():
        pass
    for role_id in _role_ids(run):
        launcher.start(role_id, Launch(run, "", "", "run", 0))
    for bundle in launcher._bundles:
        if bundle.place is None:
            bundle.send_request([])
            bundle.take_report()
        for role_id, launch in bundle._starts.items():
            placement, visible = launch.plan.placement, bundle.visible or bundle.place.gpus
            if role_id.role == "rollout":
                devices = placement.engines[role_id.index]
            else:
                rank = ROLES[role_id.role].beside_rank
                devices = [placement.trainers[role_id.index if rank is None else rank]]
            gpus = [int(visible[int(each.removeprefix("cuda:"))]) for each in devices]
            yield str(role_id), (bundle.place.node, gpus, len(visible))


def main():
    run = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=RunPlan)
    with attached(None):
        launcher = RayLauncher(NoCoordinator(), run, print, print)
        launcher.reserve(queued=False)
        print(json.dumps(dict(places(launcher, run))), flush=True)
        launcher.close()


if __name__ == "__main__":
    main()
