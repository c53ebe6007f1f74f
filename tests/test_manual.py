"""The manual's links and its example, and the source's own descriptions."""

import ast
import re

import pytest

from lab import paths
from lab.agent import settings_of
from node_agent.agent.feature import build_agent
from node_agent.service import FEATURES

PAGES = [*paths.PROJECT.glob("*.md"), *paths.PROJECT.glob("docs/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_names_files_that_exist():
    text = (paths.PROJECT / "docs/architecture.md").read_text()
    named = re.findall(r"`((?!tests|lab|node_agent)\w+/[\w/.]*)`", text)
    assert len(named) > 15
    assert [each for each in named if not (paths.PROJECT / "node_agent" / each).exists()] == []


def test_the_example_feature_needs_only_its_place_in_the_list(agent, kubernetes, name):
    text, example = (paths.PROJECT / "docs/architecture.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[0], example)
    features = (*FEATURES, example["FreeCountFeature"]())
    core = build_agent(settings_of(agent.config, publishes=True), features, dry_run=False)
    assert core.reconcile().changes.errors == []
    core.close()
    assert kubernetes.hypervisor(name)["status"]["gpu"]["freeCount"] == 3


def test_every_public_class_says_what_it_is():
    silent = [
        f"{path.name}: {node.name}"
        for path in (paths.PROJECT / "node_agent").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert silent == []
