import json
import logging
from types import SimpleNamespace

import pytest

from lab.sysfs import Sysfs
from node_agent.cmd.main import main


@pytest.fixture
def cli(capsys):
    """The real entry point, in this process."""

    def run(*arguments):
        root = logging.getLogger()
        handlers, root.handlers = root.handlers, []
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        finally:
            root.handlers = handlers
            logging.captureWarnings(False)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def discover(cli, tmp_path):
    def run(sysroot, config=""):
        (tmp_path / "discover.conf").write_text(config)
        done = cli(
            *("--config-file", tmp_path / "discover.conf", "discover", "--format", "json"),
            *("--sysroot", sysroot.root if isinstance(sysroot, Sysfs) else sysroot),
        )
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run
