import pytest
from hypothesis import given
from hypothesis import strategies as st

from node_agent import files

LATIN = st.text(' "#=[]{}aZ09\t\nä§€é—“”°×Ã', max_size=700)  # noqa: RUF001


@given(
    LATIN | st.text().map(lambda text: "a" + text.replace("\r", "")),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_unicode_text_reads_the_same_however_it_was_saved(text, line_end):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert files.decode(text.replace("\n", line_end).encode(encoding)) == text


@given(LATIN)
def test_so_does_a_file_from_windows(text):
    text += "ü"
    assert files.decode(text.encode("cp1252")) == text


@given(st.binary())
def test_a_stray_byte_in_a_comment_spoils_no_other_line(stray):
    assert files.decode(b"# " + stray + b"\nname = value").endswith("\nname = value")


def test_a_file_past_the_limit_is_refused_even_if_it_has_no_size():
    with pytest.raises(OSError, match="larger than 4 MiB"):
        files.read_bytes("/dev/zero")
