"""Runs the guides' own commands, in a folder that stands for the reader's desk."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from lab import paths


def blocks(guide: str, language: str = "sh") -> list[str]:
    text = (paths.PROJECT / f"docs/guides/{guide}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


class Desk:
    """A shell in which `node-agent`, kubectl, Helm, Ansible and `openstack` are the real ones."""

    def __init__(self, folder: Path, env: Mapping[str, object], names: Mapping[str, str]) -> None:
        """`names` replace the guides' examples, such as a host's name."""
        self.folder = folder
        self._names = names
        (folder / "bin").mkdir(parents=True)
        for name in ("ansible", "deploy"):
            (folder / name).symlink_to(paths.PROJECT / name)
        prefixes = (folder, paths.KUBERNETES, paths.HELM, paths.ANSIBLE, paths.NOVA)
        path = os.pathsep.join((*(f"{prefix}/bin" for prefix in prefixes), os.defpath))
        self._env = {"PATH": path, "HOME": str(folder), "PWD": str(folder), "LC_ALL": "C.UTF-8"}
        self._env |= {name: str(value) for name, value in env.items()}
        self.use_configuration("/dev/null")

    def use_configuration(self, path: Path | str) -> None:
        """Have `node-agent` read this file, as on the host to which it belongs."""
        command = shlex.join((str(paths.NODE_AGENT), "--config-file", str(path)))
        self.add_program("node-agent", f'exec {command} "$@"')

    def add_program(self, name: str, script: str) -> None:
        program = self.folder / "bin" / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def adapted(self, text: str) -> str:
        for example, name in self._names.items():
            text = text.replace(example, name)
        return text

    def attempt(self, script: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = ["bash", "-ec", self.adapted(script)]
        return subprocess.run(
            command, cwd=self.folder, env=self._env, input=stdin, capture_output=True, text=True
        )

    def run(self, script: str, stdin: str = "") -> str:
        done = self.attempt(script, stdin)
        if done.returncode:
            raise RuntimeError(f"`{script}` failed:\n{done.stdout[-6000:]}{done.stderr[-3000:]}")
        return done.stdout
