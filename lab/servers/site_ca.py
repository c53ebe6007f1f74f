"""A site's home-made CA, and an HTTPS server that has a certificate from it."""

import shutil
import ssl
import subprocess
from pathlib import Path

from lab.servers.scripted import Script, Scripted


class SiteCa:
    """A root without key usage, as plain openssl makes it, an intermediate, and their leaves."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "empty.cnf").write_text("")
        authority = "basicConstraints=critical,CA:TRUE"
        self._issue("root", None, authority)
        self._issue("intermediate", "root", authority)
        self._issue("server", "intermediate", "subjectAltName=IP:127.0.0.1")
        self._issue("client", "root", "extendedKeyUsage=clientAuth")
        self._issue("stranger", None, authority)
        chain = ((folder / f"{name}.crt").read_text() for name in ("server", "intermediate"))
        (folder / "chain.crt").write_text("".join(chain))
        (folder / "store").mkdir()
        shutil.copy(folder / "root.crt", folder / "store")
        self.openssl("rehash store")

    def openssl(self, arguments: str) -> None:
        command = ["openssl", *arguments.split()]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def _issue(self, name: str, issuer: str | None, extension: str) -> None:
        signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
        self.openssl(
            "req -x509 -config empty.cnf -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
            f"-keyout {name}.key -out {name}.crt -subj /CN={name} -addext {extension} {signer}"
        )


class SiteServer(Scripted):
    """A scripted server behind TLS. A test may tighten its `context`."""

    def __init__(self, authority: SiteCa, script: Script) -> None:
        super().__init__(script)
        self.context = context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(authority.folder / "chain.crt", authority.folder / "server.key")
        context.load_verify_locations(authority.folder / "root.crt")
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = self.url.replace("http", "https")
