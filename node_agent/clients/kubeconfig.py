"""Reads a kubeconfig. No error quotes the file, since a secret can be anywhere in a spoilt one."""

import contextlib
import json
import logging
import os
import re
import threading
from typing import Any

import yaml
from kubernetes import config
from kubernetes.config.kube_config import KubeConfigLoader

from node_agent import files, yaml_limits
from node_agent.clients import replies
from node_agent.model.errors import Unreachable

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000

_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key")


class KubeconfigError(ValueError):
    """A kubeconfig cannot be used. The message is safe to show."""


class _PluginErrors(logging.Filter):
    """Keeps the library's word on a failed plugin out of the log. It quotes the plugin's output."""

    def __init__(self) -> None:
        super().__init__()
        self.last = threading.local()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.funcName != "_load_from_exec_plugin":
            return True
        self.last.message = record.getMessage()
        return False


_PLUGIN_ERRORS = _PluginErrors()


class _Loader(KubeConfigLoader):  # type: ignore[misc]
    def _load_from_exec_plugin(self) -> bool:
        """Raise if the plugin fails. The library would go on without credentials."""
        if "exec" not in self._user:
            return False
        logging.getLogger().addFilter(_PLUGIN_ERRORS)
        _PLUGIN_ERRORS.last.message = ""
        if super()._load_from_exec_plugin():
            return True
        message = _PLUGIN_ERRORS.last.message
        how = "has printed no credentials"
        if status := re.match(r"exec: process returned (-?[0-9]+)", message):
            how = f"has ended with status {status[1]}"
        elif number := re.match(r"\[Errno ([0-9]+)\]", message):
            how = f"cannot be run ({os.strerror(int(number[1]))})"
        remedy = "Run it by hand to see why. Its output is not shown, since it may hold a token."
        raise Unreachable("CredentialPluginFailed", f"The kubeconfig's exec plugin {how}", remedy)


def load(path: str, settings: Any, key_folder: str) -> None:
    """Fill the library's `settings` from the current context. Inline keys go to `key_folder`.

    The library's own reader takes quadratic time, and cannot read JSON that has tabs.
    """
    path = os.path.expanduser(path)
    folder = os.path.abspath(os.path.dirname(path))
    document = _parse(_read(path, "it"))
    entries: dict[str, Any] = {}
    try:
        loader = _Loader(document, config_base_path=folder, temp_file_path=key_folder)
        context = loader.current_context["context"]
        user, cluster = (_entry(document, kind, context.get(kind)) for kind in ("user", "cluster"))
        entries = user | cluster
        if not cluster.get("server"):
            raise KubeconfigError("its cluster has no server")
        if user.get("tokenFile") and not user.get("token"):
            user["token"] = _read(os.path.join(folder, user["tokenFile"]), "its tokenFile").strip()
            if not user["token"]:
                raise KubeconfigError("its tokenFile is empty")
        loader.load_and_set(settings)
    except (KubeconfigError, Unreachable):
        raise
    except config.ConfigException as error:
        raise KubeconfigError(_reworded(str(error), entries)) from None
    except Exception:  # A field of the wrong type surfaces as any kind of error.
        raise KubeconfigError("its current context, cluster or user is malformed") from None


def _read(path: str, subject: str) -> str:
    try:
        return files.read_text(path, MAX_BYTES)
    except OSError as error:
        raise KubeconfigError(f"{subject} cannot be read ({error.strerror})") from None


def _parse(text: str) -> dict[str, Any]:
    document = None
    if text.lstrip().startswith("{") and replies.count_values(text.encode()) <= MAX_VALUES:
        with contextlib.suppress(ValueError, RecursionError):  # YAML can start with a brace too.
            document = json.loads(text)
    try:
        if document is None:
            yaml_limits.count_values(text, MAX_VALUES)
            document = yaml.load(text, yaml_limits.LOADER)
    except yaml_limits.TooMuchError as error:
        raise KubeconfigError(str(error)) from None
    except Exception as error:  # A tag or a date that does not fit raises any kind of error.
        mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
        place = f" at line {mark.line + 1}" if mark else ""
        raise KubeconfigError(f"it is malformed{place}") from None
    if not isinstance(document, dict):
        raise KubeconfigError("it is empty, or is not a kubeconfig")
    return document


def _entry(document: dict[str, Any], kind: str, name: str | None) -> dict[str, Any]:
    listed = (document.get(f"{kind}s") or ()) if name else ()
    return next((each[kind] for each in listed if each["name"] == name), {})


def _reworded(message: str, entries: dict[str, Any]) -> str:
    """Return the library's complaint without the names and paths that it quotes."""
    if message.startswith("File does not exist"):
        for field in _FILE_FIELDS:
            if entries.get(field) and message.endswith(os.path.basename(entries[field])):
                return f"the file in its {field} does not exist"
        return "a certificate or key that it names does not exist"
    if found := re.match(r"Invalid kube-config file\. Expected key ([\w-]+) in ", message):
        return f"it has no {found[1]}"
    if found := re.search(r"/(context|cluster|user)s list$", message):
        return f"it does not have exactly one {found[1]} of the name that it refers to"
    return "its current context, cluster or user is malformed"
