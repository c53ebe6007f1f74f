"""The TLS set-up of every connection that the agent makes."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from typing import NoReturn

from urllib3.util import create_urllib3_context

# A packaged Python's OpenSSL looks where it was built, and not where the host has its store.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_SYSTEM_FOLDER = "/etc/ssl/certs"


class TlsFileError(ValueError):
    """A certificate or key cannot be used. The message omits the path, as it may be a key."""


def client_context(
    ca_path: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    verify: bool = True,
) -> ssl.SSLContext:
    """Return a context that trusts the file or folder `ca_path`, or else the system's store.

    It accepts the same certificates on every Python: those that both curl and kubectl accept.
    """
    context = create_urllib3_context(cert_reqs=ssl.CERT_REQUIRED if verify else ssl.CERT_NONE)
    # The strict checks refuse a CA that has no key usage, as `openssl req -x509` makes it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if verify and ca_path:
        with _loading("the CA certificate"):
            if os.path.isdir(ca_path):
                context.load_verify_locations(capath=ca_path)
            else:
                context.load_verify_locations(cafile=ca_path)
    elif verify:
        _trust_system_store(context)
    if cert_file:
        with _loading("the client certificate or its key"):
            context.load_cert_chain(cert_file, key_file, password=_refuse_passphrase)
    return context


def _trust_system_store(context: ssl.SSLContext) -> None:
    paths = ssl.get_default_verify_paths()
    context.load_verify_locations(capath=os.environ.get("SSL_CERT_DIR") or _SYSTEM_FOLDER)
    if paths.capath:
        context.load_verify_locations(capath=paths.capath)
    for bundle in filter(None, (os.environ.get("SSL_CERT_FILE"), *_SYSTEM_BUNDLES, paths.cafile)):
        with contextlib.suppress(OSError):
            context.load_verify_locations(cafile=bundle)
            return
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    with contextlib.suppress(OSError):  # A host without a store still trusts the public CAs.
        context.load_verify_locations(cafile=DEFAULT_CA_BUNDLE_PATH)


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise TlsFileError("the client key does not belong to its certificate") from None
        raise TlsFileError(f"{what} is not valid PEM") from None
    except OSError as error:
        raise TlsFileError(f"{what} cannot be read ({error.strerror})") from None


def _refuse_passphrase() -> NoReturn:
    """Stop OpenSSL from asking on the terminal."""
    raise TlsFileError("the client key has a passphrase")
