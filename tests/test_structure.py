"""The shape of the package: its public names, its limits, and that it is extended in one place."""

import ast
import os
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

import tailrace
from tailrace.cluster.audit import audit
from tailrace.dataflow import messages as m
from tailrace.dataflow.coordinator import Coordinator
from tailrace.dataflow.engine_pool import EnginePool
from tailrace.dataflow.policy import PolicyCoordinator
from tailrace.dataflow.service import ABOUT_FILES
from tailrace.dataflow.turns import Turns
from tailrace.rollout.controller import EngineController
from tailrace.rollout.rewards.stage import RewardModelClient
from tailrace.rollout.worker import Worker

PACKAGE = Path(tailrace.__file__).parent
PUBLIC = {
    "tailrace": "train check evaluate EvalResult Result Client Job Sample Episode Reply "
    "EpisodeOver Tokens TailraceError InputError RunError",
    "tailrace.engines": "Engine Abilities EngineSpec EnginePlan Request RequestError Sampling "
    "Chunk Health WeightUpdate FileSource",
    "tailrace.engines.conformance.suite": "Conformance",
    "tailrace.rollout.rewards": "math_score",
}
DECLARATIONS = """
from tailrace.core.columns import ENGINE_COLUMNS, Column
from tailrace.core.roles import ROLES, StageRole

ENGINE_COLUMNS += [Column("chance", used_if=bool), Column("pair", bool, dtype="int32", width=2)]
next_id = Column("next_id", used_if=bool, dtype="int32")
ROLES["counter"] = StageRole(entry="extension:Counter", title="counter", writes=(next_id,))
"""


@pytest.mark.parametrize("module", PUBLIC)
def test_the_documented_names_can_be_imported(module):
    for name in PUBLIC[module].split():
        assert resolve_name(f"{module}:{name}").__name__ == name


def test_a_new_stage_and_new_columns_reach_the_loss_though_the_stage_is_killed(job):
    (site := job.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(DECLARATIONS)
    shutil.copy(Path(__file__).parent / "support/extension.py", site)
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    settings = ["train.steps=3", "train.groups_per_step=2", "rollout.segment_tokens=3"]
    settings += ["algorithm.loss=extension:loss", "algorithm.kl_coef=0.1"]
    job.run(*settings, env={"PYTHONPATH": paths})
    result = audit(job.dir)
    assert (result.problems, result.lead.steps, result.lead.tokens["dropped"]) == ([], 3, 0)
    assert [each["role"] for each in job.lines("restarts")] == ["counter 0"]
    assert (job.folder / "checked").stat().st_size == result.lead.tokens["trained"]


def test_each_message_has_a_handler_or_is_awaited_by_name():
    def handled(*classes):
        methods = (each for kind in classes for each in vars(kind).values())
        return {kind for each in methods for kind in getattr(each, "handles", ())}

    to_coordinator = handled(Coordinator, PolicyCoordinator, EnginePool, Turns) | ABOUT_FILES
    to_worker = handled(Worker, EngineController, RewardModelClient)
    to_trainer = {m.Lease, m.StageWeights, m.Save, m.Export, m.Halt}
    answers = {m.Send, m.StageBatch, m.Report, m.Welcome, m.WorkerState}
    writes = {m.Write, m.Appends}  # `Groups.write` stores those.
    declared = set(m.Message.__subclasses__()) - writes
    assert declared == to_coordinator | to_worker | to_trainer | answers


def test_no_folder_has_more_than_14_modules():
    counts = {each.parent: len([*each.parent.glob("*.py")]) for each in PACKAGE.rglob("*.py")}
    assert {folder: count for folder, count in counts.items() if count > 14} == {}


def test_every_class_of_ten_lines_has_a_docstring():
    bare = [
        f"{path.relative_to(PACKAGE)}: {node.name}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
        and node.end_lineno - node.lineno >= 9
        and not ast.get_docstring(node)
    ]
    assert bare == []


def test_the_files_that_the_architecture_page_names_exist():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    names = set(re.findall(r"`(\w+(?:/\w+)+\.py)`", page))
    assert len(names) >= 20
    assert [e for e in names if not (PACKAGE / e).exists() and not Path(e).exists()] == []
