"""The [api] group."""

import os
import re

from oslo_config import cfg, types

GROUP = "api"


def host_and_port(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{text!r} is not of the form 127.0.0.1:9415 or [::1]:9415")
    return found[1] or found[2], int(found[3])


class Listener(types.String):
    def __call__(self, value: object) -> str:
        if text := super().__call__(value):
            host_and_port(text)
        return text


OPTIONS = [
    cfg.BoolOpt("enabled", default=True, help="Serve the HTTP API and the metrics."),
    cfg.StrOpt(
        "socket",
        sample_default="$state_path/api.sock",
        help="The API's unix socket. The service's user and group may use it.",
    ),
    cfg.Opt(
        "metrics_listen",
        type=Listener(),
        help="HOST:PORT for /metrics, /healthz and /readyz alone, in plain HTTP.",
    ),
    cfg.Opt(
        "listen",
        type=Listener(),
        help="HOST:PORT for the whole API. It needs the three TLS options.",
    ),
    cfg.StrOpt("tls_cert_file", help="The server's certificate chain, as PEM."),
    cfg.StrOpt("tls_key_file", help="Its private key, as PEM without a passphrase."),
    cfg.StrOpt(
        "tls_client_ca_file",
        help="The authority of the clients' certificates. Whoever has one of them may fence this "
        "host's GPUs and decommission it.",
    ),
]


def socket_path(conf: cfg.ConfigOpts) -> str:
    return str(conf.api.socket or os.path.join(conf.state_path, "api.sock"))
