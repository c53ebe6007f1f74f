"""The manual's links and its example, and the source's own descriptions."""

import ast
import os
import re

import pytest

from lab import guests, hosts, paths
from lab.agent import Agent, settings_of
from node_agent.agent.feature import build_agent
from node_agent.cmd.main import main
from node_agent.service import FEATURES

PAGES = [*paths.PROJECT.glob("*.md"), *paths.PROJECT.glob("docs/**/*.md")]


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
    text = (paths.PROJECT / "docs/internals/architecture.md").read_text()
    named = re.findall(r"`((?!tests|lab|node_agent)\w+/[\w/.]*)`", text)
    assert len(named) > 15
    assert [each for each in named if not (paths.PROJECT / "node_agent" / each).exists()] == []


def test_the_example_feature_needs_only_its_place_in_the_list(agent, kubernetes, name):
    text, example = (paths.PROJECT / "docs/internals/architecture.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[0], example)
    features = (*FEATURES, example["FreeCountFeature"]())
    core = build_agent(settings_of(agent.config, publishes=True), features, dry_run=False)
    assert core.reconcile().changes.errors == []
    core.close()
    assert kubernetes.hypervisor(name)["status"]["gpu"]["freeCount"] == 3


def test_the_example_purpose_gets_the_cores_rules_and_record(host, tmp_path, monkeypatch, capsys):
    text, example = (paths.PROJECT / "docs/internals/architecture.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[1], example)
    gpu = hosts.add_a100(host, "0000:b1:00.0").name
    agent = Agent(tmp_path / "agent", "hv", host.root, None, None)
    program = tmp_path / "flash-gpu"
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")

    def run(*arguments):
        features = (*FEATURES, example["FlashFeature"]())
        status = main(features, ["--config-file", str(agent.config), *arguments])
        return status, "".join(capsys.readouterr())

    def flash(script):
        program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n{script}\n")
        program.chmod(0o755)
        return run("flash", gpu)

    agent.set_guests(guests.domain("tenant", gpu, running=False))
    assert ("held by the guest tenant" in flash("true")[1], (tmp_path / "ran").exists()) == (
        True,
        False,
    )
    agent.set_guests()
    assert flash("exit 3")[0] == 1
    assert "Its flashing has failed" in run("discover")[1]
    assert flash("true")[0] == 0
    assert "failed" not in run("discover")[1]
    assert "Its flashing has succeeded" in run("history")[1]


def test_every_public_class_says_what_it_is():
    silent = [
        f"{path.name}: {node.name}"
        for path in (paths.PROJECT / "node_agent").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert silent == []
