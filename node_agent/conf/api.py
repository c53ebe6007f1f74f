"""The [api] group."""

import re

from oslo_config import cfg, types

from node_agent.conf.group import Group, option


def host_and_port(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{text!r} is not of the form 127.0.0.1:9415 or [::1]:9415")
    return found[1] or found[2], int(found[3])


class Listener(types.String):
    """HOST:PORT, or nothing."""

    def __call__(self, value: object) -> str:
        if text := super().__call__(value):
            host_and_port(text)
        return text


class ApiOptions(Group, section="api"):
    """Where the service serves its HTTP API and its metrics."""

    enabled: bool = option(cfg.BoolOpt, default=True, help="Serve the HTTP API and the metrics.")
    socket: str | None = option(
        cfg.StrOpt,
        sample_default="$state_path/api.sock",
        help="The API's unix socket. The service's user and group may use it.",
    )
    metrics_listen: str | None = option(
        cfg.Opt,
        type=Listener(),
        help="HOST:PORT for /metrics, /healthz and /readyz alone, in plain HTTP.",
    )
    listen: str | None = option(
        cfg.Opt,
        type=Listener(),
        help="HOST:PORT for the whole API. It needs the three TLS options.",
    )
    tls_cert_file: str | None = option(cfg.StrOpt, help="The server's certificate chain, as PEM.")
    tls_key_file: str | None = option(
        cfg.StrOpt, help="Its private key, as PEM without a passphrase."
    )
    tls_client_ca_file: str | None = option(
        cfg.StrOpt,
        help="The authority of the clients' certificates. Whoever has one of them may fence this "
        "host's GPUs and decommission it.",
    )
