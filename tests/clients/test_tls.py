import shutil
import ssl

import pytest

from lab.servers.scripted import always
from lab.servers.site_ca import SiteCa, SiteServer
from node_agent.clients import tls
from node_agent.model.errors import BadInput, Unreachable

CA_OPTIONS = {"placement": "cafile", "kubernetes": "certificate_authority"}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return SiteCa(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def site(authority, monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(authority.folder)
    with SiteServer(authority, always(200, b'{"resource_providers": []}')) as running:
        yield running


@pytest.mark.parametrize("server", CA_OPTIONS)
@pytest.mark.parametrize("store", [("SSL_CERT_DIR", "store"), ("SSL_CERT_FILE", "root.crt")])
def test_a_ca_is_trusted_once_it_is_in_the_systems_store(ask, site, monkeypatch, server, store):
    with pytest.raises(Unreachable, match="not trusted"):
        ask(server, site.url)
    monkeypatch.setenv(*store)
    ask(server, site.url)


@pytest.mark.parametrize("server", CA_OPTIONS)
def test_a_named_ca_is_the_only_one_and_may_be_an_intermediate(
    ask, authority, site, monkeypatch, server
):
    def trusting(name, url=site.url):
        ask(server, url, **{CA_OPTIONS[server]: authority.folder / f"{name}.crt"})

    monkeypatch.setenv("SSL_CERT_DIR", "store")
    trusting("root")
    trusting("intermediate")
    with pytest.raises(Unreachable, match="not trusted"):
        trusting("stranger")
    with pytest.raises(Unreachable, match="mismatch"):
        trusting("root", site.url.replace("127.0.0.1", "localhost"))


def test_no_python_verifies_strictly():
    assert not tls.client_context().verify_flags & ssl.VERIFY_X509_STRICT


def test_client_certificates_reach_both_servers(ask, authority, site):
    site.context.verify_mode = ssl.CERT_REQUIRED
    with pytest.raises(Unreachable):
        ask("placement", site.url, cafile="root.crt")
    ask("placement", site.url, cafile="root.crt", certfile="client.crt", keyfile="client.key")
    folder = authority.folder
    user = {"client-certificate": f"{folder}/client.crt", "client-key": f"{folder}/client.key"}
    ask("kubernetes", site.url, user=user, certificate_authority=folder / "root.crt")


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_keystoneauths_tls_options_have_their_effect(ask, site):
    site.context.maximum_version = ssl.TLSVersion.TLSv1_2
    ask("placement", site.url, insecure=True, tls_min_version="1.2", tls_ciphers="ECDHE+AESGCM")
    for option in ({"tls_min_version": "1.3"}, {"tls_ciphers": "aRSA"}):
        with pytest.raises(Unreachable):
            ask("placement", site.url, insecure=True, **option)


def test_a_ca_file_that_is_replaced_needs_no_restart(placement_at, site, tmp_path):
    client = placement_at(site.url, cafile=shutil.copy("root.crt", tmp_path / "ca"))
    client.by_name("x")
    shutil.copy2("stranger.crt", tmp_path / "ca")
    with pytest.raises(Unreachable, match="not trusted"):
        client.by_name("x")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cafile": "absent"}, "CA certificate cannot be read"),
        ({"cafile": "root.key"}, "CA certificate is not valid PEM"),
        ({"certfile": "client.crt", "keyfile": "root.key"}, "does not belong"),
        ({"certfile": "client.crt", "keyfile": "locked.key"}, "has a passphrase"),
        ({"tls_ciphers": "none"}, "selects no cipher"),
    ],
)
def test_what_is_wrong_with_the_tls_options_is_named(ask, authority, site, options, expected):
    authority.openssl("pkey -in client.key -aes128 -passout pass:word -out locked.key")
    with pytest.raises(BadInput, match=expected):
        ask("placement", site.url, **options)
