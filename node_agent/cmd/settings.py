"""From the command line to the configuration."""

import argparse

from oslo_config import cfg

from node_agent.conf import loader


def sources(arguments: argparse.Namespace) -> loader.Sources:
    return loader.Sources(
        files=arguments.config_file,
        folders=arguments.config_dir,
        sysroot=arguments.sysroot,
        debug=bool(arguments.debug),
        log_file=arguments.log_file,
        publishes=arguments.publishes,
    )


def load(arguments: argparse.Namespace) -> cfg.ConfigOpts:
    return loader.load(sources(arguments))
