"""Tells the service when the state file has been replaced, as a command does."""

import logging
import threading
from collections.abc import Callable

from inotify_simple import INotify, flags

from node_agent.state.store import STATE_FILE

LOG = logging.getLogger(__name__)


def follow(folder: str, on_change: Callable[[], None]) -> None:
    try:
        events = INotify()
        events.add_watch(folder, flags.MOVED_TO)
    except OSError as error:
        LOG.warning(
            "Cannot watch %s (%s), so the service learns of a command only at the next resync. "
            "Raise fs.inotify.max_user_instances.",
            folder,
            error.strerror,
        )
        return

    def run() -> None:
        while True:
            if any(event.name == STATE_FILE for event in events.read()):
                on_change()

    threading.Thread(target=run, name="state", daemon=True).start()
