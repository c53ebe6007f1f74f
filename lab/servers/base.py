"""What the lab's servers have in common."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import requests

from lab.waiting import until

_START_SECONDS = 300


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = requests.Session()
        self.http.trust_env = False
        self._processes: list[subprocess.Popen[bytes]] = []
        folder.mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()
        self.http.close()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """It accepts connections, and never answers."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    @contextlib.contextmanager
    def thawed(self) -> Iterator[None]:
        """Let a frozen server run for a while."""
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        reply = self.http.request(method, self.url + path, json=body, timeout=30, **options)
        if not reply.ok:
            raise requests.HTTPError(f"{method} {path}: {reply.text}", response=reply)
        is_json = reply.content and "json" in reply.headers.get("Content-Type", "")
        return reply.json() if is_json else None

    def get(self, path: str, **params: str) -> Any:
        return self.call("GET", path, params=params)

    def answers(self, path: str) -> bool:
        try:
            self.get(path)
        except requests.RequestException:
            return False
        return True

    def log(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _launch(self, *command: str, env: dict[str, str] | None = None, **options: Any) -> None:
        with (self.folder / "output.log").open("ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=log,
                process_group=0,
                **{"stdin": subprocess.DEVNULL, **options},
            )
        self._processes.append(process)

    def _run(self, *command: str, env: dict[str, str] | None = None) -> None:
        """Run a program of the server's to its end."""
        environment = os.environ | (env or {})
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True)
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")
            raise RuntimeError(f"{shlex.join(command)} failed:\n{said[-3000:]}")

    def _wait_until_up(self, is_up: Callable[[], bool]) -> None:
        def probe() -> bool:
            if any(process.poll() is not None for process in self._processes):
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()[-3000:]}")
            return is_up()

        until(probe, _START_SECONDS, pause=0.1)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
