"""The reward models' process, which scores for all workers in batches."""

import torch

from tailrace.core.plan import Launch
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.models.classifier import load_classifiers


def run_classifier(launch: Launch, index: int) -> None:
    placement = launch.plan.placement
    torch.set_num_threads(placement.threads)
    classifiers = load_classifiers(launch.plan.recipe.reward, placement.trainers[-1])
    link = Link(launch.address, Peer("classifier", index, launch.incarnation), key=launch.key)
    while True:
        link.send(m.Pull())
        batch = link.receive()
        assert isinstance(batch, m.Batch)
        for name, classifier in classifiers.items():
            requests = [each for each in batch.requests if each.part == name]
            scores = iter(classifier.score([e for each in requests for e in each.exchanges]))
            for each in requests:
                link.send(m.Classified(each.ticket, [next(scores) for _ in each.exchanges]))
