"""A saved kernel log counts the same, whichever program saved it and however it was copied."""

import json
import subprocess

import pytest

from node_agent.host import saved_log
from node_agent.host.kernel_log import KernelLog
from node_agent.host.sysroot import Directory
from node_agent.model.signals import Logged

XID = "NVRM: Xid (PCI:0000:b1:00): 48, pid=1, name=python3"
FORGED = [f"x[7]: segfault in {XID}", f"Killed process 7 (x kernel: {XID})"]
CURSOR = f"s={'a' * 32};i=1"
JOURNALS = [
    "Dec 25 03:00:00 hv1 {tag}: {text}",
    "Dec  5 03:00:00.123456 {tag}: {text}",
    "déc. 25 03:00:00 hv1.example.org {tag}: [ 9214.812345] {text}",
    "Dec 25 03:00:00 hv1 kern.err {tag}: [ 9214.812345][ T1234] {text}",
    "<3>Dec 25 03:00:00 hv1 {tag}: {text}",
    "<3>1 2026-12-25T03:00:00.123456+00:00 hv1 {tag} - - - [ 9214.812345] {text}",
    "2026-12-25T03:00:00+0100 hv1 {tag}: {text}",
    "2026-12-25T03:00:00.123456+01:00 hv1 {tag}: [ 9214.812345] {text}",
    "Fri 2026-12-25 03:00:00 CET hv1 {tag}: {text}",
    "[ 9214.812345] hv1 {tag}: {text}",
    "[ 9214.812345 <    0.000012 >] hv1 {tag}: {text}",
    "1798167600.123456 hv1 {tag}: {text}",
    "Dec 25 03:00:00 hv1 {tag}: \x1b[0;1;31m\x1b[0;1;39m{text}\x1b[0m",
    '{{"MESSAGE":"{text}","_TRANSPORT":"{tag}"}}',
    '{{\n\t"MESSAGE" : "{text}",\n\t"_TRANSPORT" : "{tag}"\n}}',
    f"__CURSOR={CURSOR}\n_TRANSPORT={{tag}}\nMESSAGE={{text}}\n",
    f"Fri 2026-12-25 03:00:00.1 UTC [{CURSOR}]\n    MESSAGE={{text}}\n    _TRANSPORT={{tag}}",
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "dev").mkdir(exist_ok=True)
        raw = content.encode() if isinstance(content, str) else content
        (tmp_path / "dev/kmsg").write_bytes(raw)
        return KernelLog(Directory(str(tmp_path))).read()

    return read


@pytest.fixture
def dmesg(tmp_path):
    """The real dmesg, on a file in place of the kernel's buffer."""

    def run(flags, *messages):
        lines = (f"<3>[ 92{n}4.812345] {text}\n" for n, text in enumerate(("boot", *messages)))
        (tmp_path / "buffer").write_text("".join(lines))
        command = ["dmesg", "--file", tmp_path / "buffer", *flags.split()]
        return subprocess.run(command, capture_output=True, check=True).stdout

    return run


def xids(reading):
    return [each.xid for each in reading.entries]


@pytest.mark.parametrize("more", ["", "-x", "-x --color=always"])
@pytest.mark.parametrize(
    "flags", ["", "-T", "-H", "-t", "-e", "-d", "-T -d", "-t -d", "--time-format iso"]
)
def test_each_format_of_dmesg(read, dmesg, flags, more):
    reading = read(dmesg(f"{flags} {more}", XID))
    assert (xids(reading), reading.problem) == ([48], None)
    assert xids(read(dmesg(f"{flags} {more}", *FORGED))) == []


def test_dmesg_raw_and_as_json(read, dmesg):
    assert (xids(read(dmesg("-r", XID))), xids(read(dmesg("-r", *FORGED)))) == ([48], [])
    records = [{"pri": 3, "msg": text} for text in (*FORGED, XID.replace("48", "79"))]
    assert xids(read(json.dumps({"dmesg": records}, indent=3))) == [79]


@pytest.mark.parametrize("form", JOURNALS, ids=range(len(JOURNALS)))
def test_each_format_of_the_journal_and_of_syslog(read, form):
    def saved(*entries):
        return read("\n".join(form.format(tag=tag, text=text) for tag, text in entries))

    reading = saved(("sshd", "hello"), ("kernel", XID))
    assert (xids(reading), reading.problem) == ([48], None)
    others = [(tag, text) for tag in ("sshd", "app[7]") for text in (XID, f"kernel: {XID}")]
    assert xids(saved(*(("kernel", text) for text in FORGED), *others)) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_copy_from_windows(read, encoding, cut):
    text = f"{XID}\r\n" + "[ 1.0] 85 °C\r\n" * 9000 + f"[ 2.0] {XID.replace('48', '79')}\r\n"
    raw = text.encode(encoding)
    assert xids(read(raw[: len(raw) - cut])) == [48, 79]


def test_a_message_of_several_lines_is_one_and_its_later_lines_start_none(read):
    lines = ["[ 1.0] NVRM: The NVIDIA GPU 0000:b1:00.0", "NVRM: has", "NVRM: fallen off the bus"]
    assert [each.kind for each in read("\n       ".join(lines)).entries] == [Logged.PROBE_FAILED]
    assert xids(read(f"[ 1.0] x\n       {XID}\n[ 2.0] x\r{XID}")) == []


def test_an_xid_in_an_unknown_format_is_pointed_out(read):
    reading = read(f"first\nhv1|3|{XID}")
    assert (xids(reading), "an Xid in line 2" in reading.problem) == ([], True)


def test_a_log_past_its_limit_counts_as_far_as_it_is_read_and_says_so(mixed, discover):
    (mixed.root / "dev/kmsg").write_text(f"{XID}\n" + "x" * saved_log.MAX_BYTES)
    found = discover(mixed)
    assert [each.get("healthReason") for each in found["gpuDevices"]] == [None, "Xid48", None]
    assert ["dev/kmsg is larger than 8 MiB" in each for each in found["warnings"]] == [True]
