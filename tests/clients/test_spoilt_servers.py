import json
from urllib.parse import parse_qs, urlsplit

import pytest

from lab.servers.scripted import SLOW_PARTS, Scripted, Trickling, always
from node_agent.clients import replies
from node_agent.clients.hypervisors import HypervisorClient
from node_agent.model.errors import BadInput, Refused, Unreachable
from node_agent.model.provider import Consumer, Provider
from node_agent.threads import call_with_timeout

SERVERS = ("keystone", "placement", "kubernetes")
ABSENT = Provider("11111111-2222-3333-4444-555555555555", "absent", None, 0)
PROXIES_PAGES = {
    "html": always(404, b"<h1>404 Not Found</h1>", "text/html"),
    "empty": always(404, b""),
    "go": always(404, b"404 page not found\n", "text/plain"),
    "json": always(404, b'{"message": "no Route matched with those values"}'),
}
CALLS_THAT_ALLOW_404 = {
    "read": lambda client: client.by_uuid(ABSENT.uuid),
    "delete": lambda client: client.delete(ABSENT),
    "release": lambda client: client.set_allocations(Consumer(ABSENT.uuid, None, {}), {}),
}


@pytest.mark.parametrize("page", PROXIES_PAGES)
def test_a_proxys_404_never_means_that_something_is_gone(placement_at, kubernetes_at, page):
    with Scripted(PROXIES_PAGES[page]) as proxy:
        client, api = placement_at(proxy.url), kubernetes_at(proxy.url)
        for call in CALLS_THAT_ALLOW_404.values():
            with pytest.raises(Unreachable, match="another kind of server answers 404"):
                call(client)
        for method in ("GET", "PATCH", "DELETE"):
            with pytest.raises(Unreachable, match="another kind of server answers 404"):
                api.request(method, "/api/v1/nodes/x", allow=(404,))


@pytest.mark.parametrize("call", CALLS_THAT_ALLOW_404)
def test_placements_own_404_means_gone_unless_the_path_is_wrong(placement, placement_at, call):
    assert CALLS_THAT_ALLOW_404[call](placement_at(placement.url)) is None
    with pytest.raises(Unreachable, match="path leads to a 404"):
        CALLS_THAT_ALLOW_404[call](placement_at(f"{placement.url}/wrong"))


@pytest.mark.parametrize("path", ["/api/v1/nodes/x", "/apis/a.b/v1/c", "/openapi/v3/apis/a.b/v1"])
def test_the_api_servers_own_404_counts_even_without_its_headers(
    kubernetes, api_of, kubernetes_at, path
):
    def relay(client, _):
        reply = kubernetes.http.get(kubernetes.url + client.path)
        client.answer(reply.status_code, "application/json", reply.content)

    with Scripted(relay) as gateway:
        for api in (api_of(kubernetes.admin_kubeconfig), kubernetes_at(gateway.url)):
            assert api.request("GET", path, allow=(404,)).status == 404


def test_withdraw_fails_behind_a_proxy_that_answers_404(cli, agent, kubernetes, tmp_path):
    assert cli("--config-file", agent.config, "sync").status == 0
    with Scripted(PROXIES_PAGES["html"]) as proxy:
        text = kubernetes.kubeconfig.read_text().replace(kubernetes.url, proxy.url)
        (tmp_path / "k").write_text(text)
        agent.configure(
            kubernetes={"kubeconfig": tmp_path / "k"}, placement={"endpoint": proxy.url}
        )
        done = cli("--config-file", agent.config, "withdraw")
    assert (done.status, done.err.count("another kind of server answers 404")) == (3, 3)


@pytest.mark.parametrize("part", SLOW_PARTS)
@pytest.mark.parametrize("server", SERVERS)
def test_the_timeout_holds_for_a_server_that_sends_a_byte_at_a_time(ask, server, part):
    with Trickling(part, pause=0.02, seconds=10) as slow:
        with pytest.raises(Unreachable, match="timed out"):
            ask(server, slow.url, timeout=0.15)
        assert not slow.outlasted


@pytest.mark.parametrize("content", [b"{}", b"[]", b'{"token": 1}', b"<p>"])
def test_another_kind_of_server_at_keystones_address(ask, content):
    with Scripted(always(200, content)) as server, pytest.raises(Unreachable):
        ask("keystone", server.url)


def test_a_keystone_that_answers_401_to_everything_is_not_waited_for(ask):
    with Scripted(always(401, b"{}")) as server, pytest.raises(BadInput, match="refused the login"):
        call_with_timeout(lambda: ask("keystone", server.url), 30, "login")


def answer_of(size=0, zeros=1):
    start = b'{"resource_providers":[],"x":[' + b",".join([b"0"] * zeros) + b"]}"
    return start.ljust(size)


@pytest.mark.parametrize("server", SERVERS)
def test_an_answer_is_read_at_its_limits_and_refused_past_them(ask, server):
    most_zeros = replies.MAX_JSON_VALUES - replies.count_values(answer_of()) + 1
    with Scripted(always(200, answer_of(4 << 20, most_zeros))) as flood:
        if server != "keystone":
            ask(server, flood.url)
        flood.script = always(200, answer_of((4 << 20) + 1))
        with pytest.raises(Unreachable, match="exceeds 4 MiB"):
            ask(server, flood.url)
        flood.script = always(200, answer_of(zeros=most_zeros + 1))
        with pytest.raises(Unreachable, match="more than 250,000 values"):
            ask(server, flood.url)


def test_a_watch_event_has_the_same_limit(kubernetes_at):
    events = answer_of(4 << 20) + b"\n" + answer_of((4 << 20) + 1) + b"\n"
    with Scripted(always(200, events)) as flood:
        watch = kubernetes_at(flood.url).stream("/api", 5)
        assert next(watch)["x"] == [0]
        with pytest.raises(Unreachable, match="exceeds 4 MiB"):
            next(watch)


def test_a_list_of_large_objects_is_read_in_shorter_pages(kubernetes_at):
    def listing(client, _):
        query = parse_qs(urlsplit(client.path).query)
        start = int(query.get("continue", [0])[0])
        end = min(start + int(query["limit"][0]), 10)
        items = [{"number": number, "x": "x" * (1 << 20)} for number in range(start, end)]
        page = {"metadata": {"continue": str(end) if end < 10 else ""}, "items": items}
        client.answer(200, "application/json", json.dumps(page).encode())

    with Scripted(listing) as server:
        pages = kubernetes_at(server.url).pages("/api", {})
        assert [each["number"] for page in pages for each in page["items"]] == list(range(10))


@pytest.mark.parametrize("mib", [1.7, 2.5, 3.5, 12], ids=["etcd", "grpc", "server", "far past"])
def test_a_status_that_is_too_large_is_reported_as_that(kubernetes, api_of, name, mib):
    kubernetes.create_hypervisor(name)
    client = HypervisorClient(api_of(kubernetes.kubeconfig, timeout=30), name, None)
    conditions = [
        {"type": f"T{number}", "status": "True", "reason": "R", "message": "x" * 30_000}
        | {"lastTransitionTime": "2026-01-01T00:00:00Z"}
        for number in range(round(mib * 35))
    ]
    with pytest.raises(Refused, match="as too large") as caught:
        client.apply_status(client.get(), {"conditions": conditions})
    assert caught.value.reason == "KubernetesTooLarge"
