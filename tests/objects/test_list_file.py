"""The fleet file is read in pieces, and must read the same wherever a piece ends."""

import json

import pytest

from node_agent import files
from node_agent.model.errors import BadInput
from node_agent.objects import list_file

HOST = {"metadata": {"name": "zürich-𝄞"}, "spec": {"a": [True, None, -1.5e-7, 'x"\\\n']}}


@pytest.mark.parametrize(("encoding", "escaped"), [("utf-8", 0), ("utf-8", 1), ("utf-16", 0)])
def test_a_piece_may_end_anywhere(tmp_path, encoding, escaped):
    document = {"count": 12345, "ratio": -1.5e-7, "items": [HOST, HOST], "kind": "List"}
    text = json.dumps(document, ensure_ascii=bool(escaped))
    piece = files.CHUNK_BYTES // (2 if encoding == "utf-16" else 1)
    for shift in range(len(text.encode())):
        (tmp_path / "fleet").write_text(" " * (piece - shift) + text, encoding)
        assert list(list_file.read(str(tmp_path / "fleet"))) == [HOST, HOST], shift


def test_an_error_far_into_the_file_names_its_line(tmp_path):
    (tmp_path / "fleet").write_text("[\n" + f"{json.dumps(HOST)},\n" * 3000 + "{oops}]")
    with pytest.raises(BadInput, match="line 3002"):
        list(list_file.read(str(tmp_path / "fleet")))
