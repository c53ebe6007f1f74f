"""The extender's protocol, with whole Nodes in the request."""

import json

import pytest
import requests

from lab.node.scheduling import Extender
from node_agent.features.kubelet.policy import topology

RESOURCE = "nvidia.com/gpu-topo"
PAIRS = tuple(
    tuple(0 if a == b else 50 if a // 2 == b // 2 else 10 for b in range(4)) for a in range(4)
)


@pytest.fixture(scope="module")
def extender(tmp_path_factory):
    with Extender(tmp_path_factory.mktemp("extender"), None) as running:
        yield running


def annotation(*free, **fields):
    best, loss = topology.summarise(PAIRS, free)
    return json.dumps({"version": 1, "free": free, "bestScores": best, "singleLoss": loss} | fields)


NODES = {
    "whole": annotation(0, 1, 2, 3),
    "odd": annotation(0, 1, 2),
    "apart": annotation(0, 2),
    "last": annotation(3),
    "full": annotation(),
    "missing": None,
    "cut": annotation(0, 1)[:-5],
    "words": annotation(0, 1, bestScores=["a", "b"]),
    "short": annotation(0, 1, bestScores=[0]),
    "list": "[]",
    "newer": annotation(0, 1, version=2),
}


def ask(extender, verb, *counts, init=()):
    def container(count, **more):
        return {"resources": {"limits": {RESOURCE: str(count)}}, **more}

    spec = {
        "containers": list(map(container, counts)),
        "initContainers": list(map(container, init)),
    }
    items = [
        {"metadata": {"name": name, "annotations": text and {RESOURCE: text}}}
        for name, text in NODES.items()
    ]
    body = {"Pod": {"spec": spec}, "Nodes": {"items": items}, "NodeNames": None}
    return extender.call("POST", f"/{verb}", body)


def ranking(extender, *counts):
    scores = {each["Host"]: each["Score"] for each in ask(extender, "prioritize", *counts)}
    assert scores.keys() == NODES.keys()
    return {name: score for name, score in scores.items() if score}


def test_a_bad_annotation_fails_that_node_alone(extender):
    reply = ask(extender, "filter", 1, 1)
    assert [each["metadata"]["name"] for each in reply["Nodes"]["items"]] == [
        "whole",
        "odd",
        "apart",
    ]
    assert (list(reply["FailedNodes"]), reply["Error"]) == (["last", "full"], "")
    assert list(reply["FailedAndUnresolvableNodes"]) == list(NODES)[5:]
    assert len(ask(extender, "filter", 1, init=[4])["Nodes"]["items"]) == 1
    assert len(ask(extender, "filter")["Nodes"]["items"]) == len(NODES)


def test_one_gpu_goes_where_it_breaks_least_and_more_where_they_link_best(extender):
    assert ranking(extender, 1) == {"last": 10, "apart": 7, "odd": 4, "whole": 1}
    assert ranking(extender, 2) == {"whole": 10, "odd": 10, "apart": 1}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ([], 400),
        ({"Pod": {}}, 400),
        ({"Pod": {"spec": {"containers": [{"resources": {"limits": {RESOURCE: "x"}}}]}}}, 400),
        ({"Pod": {}, "NodeNames": ["a"]}, 503),
    ],
)
def test_a_request_that_cannot_be_answered_says_why(extender, body, status):
    with pytest.raises(requests.HTTPError) as caught:
        extender.call("POST", "/filter", body)
    assert (caught.value.response.status_code, set(caught.value.response.json())) == (
        status,
        {"reason", "message"},
    )
