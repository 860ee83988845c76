"""The rules of docs/architecture.md on who may import what. Imports inside functions count too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from grpo import _siblings

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
PACKAGES = ("grpo", "rewards", "rollout_workers")
# A part may import only from the lines below its own.
LAYERS = [
    ["grpo.__main__"],
    ["grpo.cli"],
    ["grpo"],
    ["grpo.api"],
    ["grpo.commands"],
    ["grpo.experiments"],
    ["grpo.launch", "grpo.fork"],
    ["grpo.stages"],
    ["grpo.processes"],
    ["grpo.trainer", "grpo.warm_up"],
    ["grpo.loop"],
    ["grpo.preflight"],
    ["grpo.rollout"],
    ["grpo.episodes"],
    ["grpo.sync"],
    ["grpo.learner"],
    ["grpo.runs"],
    ["grpo.cluster"],
    ["grpo.data", "grpo.objective"],
    ["grpo.config", "grpo.intervals"],
    ["grpo.types", "grpo.errors", "grpo._siblings"],
    ["rewards", "rollout_workers"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    names = (name for name in imported_names(tree) if name.partition(".")[0] in PACKAGES)
    return {name if name in TREES else name.rpartition(".")[0] for name in names}


IMPORTS = {module: own_imports(tree) for module, tree in TREES.items()}


def part_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("grpo.") else 1])


def test_imports_point_down():
    assert {part_of(module) for module in IMPORTS} == DEPTH.keys()
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if part_of(module) != part_of(other) and DEPTH[part_of(other)] <= DEPTH[part_of(module)]
    ]
    assert upward == []


@pytest.mark.parametrize("depth", [3, 4], ids=["folders", "modules"])
def test_there_is_no_cycle(depth):
    def cut(module):
        return ".".join(module.split(".")[:depth])

    graph = graphlib.TopologicalSorter()
    for module, others in IMPORTS.items():
        graph.add(cut(module), *{cut(other) for other in others} - {cut(module)})
    graph.prepare()  # which raises CycleError, and names the cycle


def test_each_module_of_rewards_that_the_driver_needs_is_loaded_beside_a_users_own():
    loaded = set(_siblings._DRIVER_MODULES)
    while more := {other for module in loaded for other in IMPORTS[module]} - loaded:
        loaded |= more
    needed = {other for module in IMPORTS if part_of(module) != "rewards" for other in IMPORTS[module]}
    assert {module for module in needed if part_of(module) == "rewards"} - loaded == set()


def test_mock_is_for_tests_only():
    others = [path for folder in ("benchmarks", "configs", "examples") for path in (ROOT / folder).rglob("*.py")]
    trees = TREES | {str(path): ast.parse(path.read_bytes()) for path in others}
    assert [name for name, tree in trees.items() if any("unittest" in each for each in imported_names(tree))] == []


def test_no_remote_call_is_a_name_in_a_string():
    """Only Actor talks to Ray, and mypy sees to it that its callers pass methods. Here a string is looked for too."""
    methods = {"call", "call_by_reference", "run", "run_by_reference", "start", "build"}
    for module, tree in TREES.items():
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]
        if module not in ("grpo.cluster.actors", "grpo.cluster.placement"):
            assert not [call for call in calls if call.func.attr == "remote"], module
        if part_of(module) in (
            "grpo.experiments",
            "grpo.launch",
            "grpo.stages",
            "grpo.processes",
            "grpo.loop",
            "grpo.warm_up",
            "grpo.trainer",
            "grpo.rollout",
            "grpo.sync",
            "grpo.learner",
            "rollout_workers",
        ):
            firsts = [call.args[0] for call in calls if call.func.attr in {*methods, "collective_rpc"} and call.args]
            assert not [first for first in firsts if isinstance(first, ast.Constant | ast.JoinedStr)], module


def test_private_names_of_libraries_are_imported_only_in_compat():
    private = [
        f"{module} imports {name}"
        for module, tree in TREES.items()
        for name in imported_names(tree)
        if re.search(r"\._[a-z]", name) and name.partition(".")[0] not in PACKAGES and not module.endswith(".compat")
    ]
    assert private == []


def test_rewards_need_neither_ray_nor_torch():
    """A reward model is a torch model, and is loaded only in its own process."""
    users = {
        module
        for module, tree in TREES.items()
        if part_of(module) == "rewards" and {name.partition(".")[0] for name in imported_names(tree)} & {"ray", "torch"}
    }
    assert users == {"rewards.builtin.reward_model"}
