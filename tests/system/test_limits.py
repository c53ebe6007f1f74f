"""The limits in the manual: input at a limit fits the memory, and past it is refused.

Where the service reads an input too, a command's growth must fit what the idle service leaves free.
"""

import contextlib
import gzip
import http.client
import io
import json
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from lab import faults, fleets, hosts, paths
from lab.agent import Agent
from lab.node.scheduling import Extender
from lab.node.stand_in import StandInKubelet
from lab.processes import peak_mib
from lab.servers.loopback import Loopback, QuietHandler
from lab.waiting import until

pytestmark = pytest.mark.usefixtures("real_program")

KIB, MIB = 1 << 10, 1 << 20
UNIT_MIB, IDLE_MIB, EXTENDER_MIB = 192, 95, 256
SECONDS = 60
ONE = "0000:b1:00.0"
XID = "NVRM: Xid (PCI:0000:b1:00): 48, pid=1\n"
RESOURCE = "nvidia.com/gpu-topo"

# A child starts with its parent's peak, so a small parent stands between pytest and the command.
MEASURE = f"""
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
status = subprocess.run(sys.argv[1:], timeout={SECONDS}).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


def measured(*command, stdin=subprocess.DEVNULL):
    began = time.monotonic()
    words = [sys.executable, "-S", "-c", MEASURE, *map(str, command)]
    done = subprocess.run(words, stdin=stdin, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    err, _, peak = done.stderr.rstrip().rpartition("\n")
    print(f"{int(peak) >> 10} MiB, {time.monotonic() - began:.1f} s")
    return SimpleNamespace(
        status=done.returncode, out=done.stdout, text=done.stdout + err, mib=int(peak) / KIB
    )


@pytest.fixture(scope="module")
def ordinary_mib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    agent = Agent(folder, "hv", hosts.mixed_server(folder / "host").root, None, None)
    return measured(paths.NODE_AGENT, "--config-file", agent.config, "discover").mib


@pytest.fixture
def alone(mixed, tmp_path):
    """An agent that has no servers."""
    yield Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    shutil.rmtree(tmp_path)  # These inputs are too large to leave behind.


@pytest.fixture
def run(alone, ordinary_mib):
    def run(*arguments, **options):
        command = paths.NODE_AGENT, "--config-file", alone.config, *arguments, "--format", "json"
        done = measured(*command, **options)
        # The service never reads a fleet file.
        beside = 0 if "--fleet" in arguments else IDLE_MIB - ordinary_mib
        assert done.mib + beside < UNIT_MIB
        return done

    return run


def reasons(done):
    return [
        each["healthReason"]
        for each in json.loads(done.out)["gpuDevices"]
        if each.get("healthReason")
    ]


def filled(size, unit, start="", end=""):
    """Return an ASCII text of exactly `size` bytes, most of which repeat `unit`."""
    room = size - len(start) - len(end)
    return start + (unit * (room // len(unit))).ljust(room) + end


def dcgm_page(exporter, wanted=2 * MIB):
    exporter.show(ONE, ECC_DBE_VOL_TOTAL=1)
    counters = exporter.text * (wanted // len(exporter.text))
    return filled(16 * MIB, "#\n", counters)


def test_the_dcgm_page(alone, run, exporter):
    alone.configure(health={"dcgm_url": exporter.url})
    exporter.text = dcgm_page(exporter)
    assert reasons(run("discover")) == ["DoubleBitEcc"]
    exporter.text += "#"
    assert "exceeds 16 MiB" in run("discover").text
    exporter.text = dcgm_page(exporter, 15 * MIB)
    assert "counters exceed 2 MiB" in run("discover").text


def test_an_exporter_that_sends_one_byte_a_second(alone, run):
    class Dripping(QuietHandler):
        def do_GET(self):  # noqa: N802
            with contextlib.suppress(OSError):
                for byte in b"HTTP/1.1 200 OK\r\nServer: " + b"x" * SECONDS:
                    self.wfile.write(bytes([byte]))
                    time.sleep(1)

    with Loopback(Dripping) as server:
        alone.configure(health={"dcgm_url": server.url, "dcgm_timeout": 2})
        assert "timed out" in run("discover").text


def vendor_files(agent, files, devices, links=0, peers=0, resources=0, size=0):
    folder = agent.config.with_name("vendors")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    link = {"peerMinor": ",".join(map(str, range(300, 300 + peers))), "type": "L"}
    shared = {"vendor": "v", "model": "m", "topology": {"p2pLinks": [link] * links}}
    shared["resources"] = {f"resource-{n}": "15Gi" for n in range(resources)}
    for number in range(files):
        listed = [shared | {"uuid": f"{number}-{n}"} for n in range(devices)]
        (folder / f"{number}.json").write_text(json.dumps(listed, separators=",:").ljust(size))
    agent.configure(vendor_files={"directory": folder})
    return folder


@pytest.mark.parametrize(
    ("shape", "devices", "refusal"),
    [
        ({"files": 256, "devices": 4, "size": 16 * KIB}, 1024, None),
        ({"files": 4, "devices": 256, "links": 48, "peers": 1, "resources": 32}, 1024, None),
        ({"files": 4, "devices": 256, "links": 1, "peers": 96, "size": MIB}, 1024, None),
        ({"files": 257, "devices": 1}, 0, "more than 256 files"),
        ({"files": 1, "devices": 257}, 0, "more than 256 devices"),
        ({"files": 1, "devices": 1, "size": MIB + 1}, 0, "larger than 1 MiB"),
        ({"files": 256, "devices": 1, "size": MIB}, 4, "4 MiB in all"),
        ({"files": 256, "devices": 256}, 1024, "1,024 devices in all"),
        ({"files": 16, "devices": 256, "links": 1, "peers": 256}, 256, "100,000 links and peers"),
    ],
    ids=range(9),
)
def test_vendor_files(alone, run, shape, devices, refusal):
    vendor_files(alone, **shape)
    found = json.loads(run("discover").out)
    assert len(found["gpu"].get("vendorDevices", ())) == devices
    assert any(refusal in each for each in found["warnings"]) if refusal else not found["warnings"]


def fleet(path, count, size, indent=None):
    """Write hosts of eight cards each, with as many guests as bring a host to `size` bytes."""
    guest = fleets.guest("instance-00000000", "nvidia-746")
    guests = [guest] * max(0, size // len(json.dumps(guest)) - 5)
    host = fleets.hypervisor("NAME", [fleets.whole_card()] * 8, guests, capacity=(64, 4096))
    text = json.dumps(host, indent=indent)
    with path.open("w") as file:
        file.write('{"apiVersion": "v1", "items": [')
        file.writelines("," * bool(n) + text.replace("NAME", f"hv{n}") for n in range(count))
        file.write('], "kind": "List"}')
    return path


def piped(run, path):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        return run("fleet", "--fleet", "/dev/stdin", stdin=cat.stdout)


def test_a_real_fleet_of_10000_hosts(run, tmp_path):
    path = fleet(tmp_path / "fleet.json", 10_000, 8500)
    assert path.stat().st_size > 80 * MIB
    assert json.loads(piped(run, path).out)["models"][0]["gpus"]["free"] == 80_000
    plan = json.loads(run("preflight", "--host", "hv9999", "--fleet", path).out)
    assert len(plan["instances"]) > 30


def test_the_fleet_file(run, tmp_path):
    path = fleet(tmp_path / "fleet.json", 25_000, 6500, indent=4)
    with path.open("a") as file:
        file.writelines(" " * MIB for _ in range(511 - path.stat().st_size // MIB))
        file.write(" " * (512 * MIB - file.tell()))
    assert len(json.loads(run("fleet", "--fleet", path).out)["hosts"]) == 25_000
    with path.open("w") as file:
        file.truncate(2048 * MIB)
    assert "larger than 512 MiB" in run("fleet", "--fleet", path).text
    with subprocess.Popen(["yes", " " * 999], stdout=subprocess.PIPE) as endless:
        assert "512 MiB" in run("fleet", "--fleet", "/dev/stdin", stdin=endless.stdout).text
    assert "more than 25,000 hosts" in piped(run, fleet(path, 25_001, 0)).text


def test_one_object_of_the_fleet_file(run, tmp_path):
    path, start = tmp_path / "fleet.json", '{"metadata": {"name": "h"}, "x": ['
    path.write_text(f"[{','.join([filled(2 * MIB, '{},', start, '0]}')] * 3)}]")
    assert json.loads(run("fleet", "--fleet", path).out)["unknownHosts"] == ["h"]
    path.write_text(f"[{filled(64 * MIB, '{},', start, '0]}')}]")
    assert "an object in it is larger than 2 MiB" in run("fleet", "--fleet", path).text


def tarball(path, host, members):
    with tarfile.open(path, "w:gz", compresslevel=1) as packed:
        packed.add(host.root, ".")
        for name, content in members(len(packed.getmembers())):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return path


def test_a_capture(run, mixed, tmp_path):
    def replay(members):
        return run("discover", "--sysroot", tarball(tmp_path / "host.tar.gz", mixed, members))

    def at_every_limit(entries):
        yield from ((f"zeros{n}", bytes(15 * MIB)) for n in range(10))
        yield from ((f"f{n}", b"%240d" % n) for n in range(100_000 - entries - 10))

    assert len(json.loads(replay(at_every_limit).out)["gpuDevices"]) == 3
    past = {
        "100,000 entries": lambda _: ((f"{n}/" + "a/" * 400 + "f", b"") for n in range(300)),
        "32 MiB of distinct": lambda _: ((f"f{n}", bytes([n]) * MIB) for n in range(33)),
        "256 MiB": lambda _: ((f"f{n}", bytes(MIB)) for n in range(257)),
        "header that is larger": lambda _: [("x" * 2 * MIB, b"")],
    }
    for refusal, members in past.items():
        done = replay(members)
        assert (done.status, refusal in done.text) == (2, True), done.text


def fence(run, address):
    """Without Placement a fence is stored, and has no effect."""
    errors = json.loads(run("fence", address, "--reason", "kept").out)["errors"]
    assert {each["reason"] for each in errors} == {"FenceIneffective"}


def test_the_state_file(alone, run):
    fence(run, ONE)
    path = alone.state_path / "state.json"
    state = json.loads(path.read_text())
    state["announced"] = {f"{n:x}": "" for n in range(130_000)}
    for name in ("state.json", "state.copy"):
        path.with_name(name).write_text(json.dumps(state).ljust(2 * MIB))
    fence(run, "0000:ca:00.0")
    assert not list(alone.state_path.glob("*.corrupt-*"))
    for text in (filled(2 * MIB, "{},", "[", "0]"), path.read_text().ljust(2 * MIB + 1)):
        path.write_text(text)
        fence(run, ONE)
    assert len(list(alone.state_path.glob("*.corrupt-*"))) == 2


def test_a_state_that_could_not_be_read_back_is_not_written(alone, run):
    fence(run, ONE)
    state = json.loads((alone.state_path / "state.json").read_text())
    state["announced"] = {f"{n:x}": "" for n in range(155_000)}  # Indented, it is past the limit.
    for name in ("state.json", "state.copy"):
        (alone.state_path / name).write_text(json.dumps(state))
    assert "larger than 2 MiB" in run("fence", "0000:ca:00.0", "--reason", "new").text
    assert json.loads((alone.state_path / "state.json").read_text()) == state


@pytest.mark.parametrize("unit", ["\n", "x", XID.replace("48", "13")], ids=range(3))
def test_the_saved_kernel_log(run, mixed, unit):
    log = mixed.root / "dev/kmsg"
    log.write_text(filled(8 * MIB, unit, end=f"\n{XID}"))
    done = run("discover")
    assert (reasons(done), json.loads(done.out)["warnings"]) == (["Xid48"], [])
    if unit == "x":
        log.write_text(filled(64 * MIB, unit, end=f"\n{XID}"))
        assert "larger than 8 MiB" in run("discover").text


def nvlinks(size):
    rows = ["GPU0 GPU1 GPU2", "GPU0 X SYS SYS", "GPU1 SYS X NV12", "GPU2 SYS NV12 X", "GPU3 X "]
    return filled(size, "ab ", "\n".join(rows))


def test_saved_nvlinks(alone, run, tmp_path):
    alone.configure(topology={"nvlink_file": tmp_path / "links"})
    (tmp_path / "links").write_text(nvlinks(MIB))
    assert "NV12" in run("discover").out
    (tmp_path / "links").write_text(nvlinks(MIB + 1))
    assert "larger than 1 MiB" in run("doctor").text


def test_module_ids_and_partitions(tmp_path):
    def read(reader, content):
        (tmp_path / "saved").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        program = (
            "import sys; from node_agent.features.fabric import board_files\n"
            f"try: print(board_files.{reader}(sys.argv[1]))\n"
            "except board_files.BadInput as error: print(error)"
        )
        return measured(sys.executable, "-c", program, tmp_path / "saved")

    start = f'<nvidia_smi_log><gpu id="{ONE}"><gpu_module_id>7</gpu_module_id></gpu>'
    end, table = "</nvidia_smi_log>", '{"numPartitions": 0, "partitionInfo": [], "x": ['
    cases = [
        ("read_modules", filled(4 * MIB, '<a b="">x</a>'.ljust(51), start, end), "problem=None"),
        ("read_modules", filled(4 * MIB, "<a/>", start, end), "250,000 tags"),
        ("read_modules", filled(4 * MIB, "<nvidia_smi_log>"), "truncated"),
        ("read_modules", filled(4 * MIB + 1, " ", start, end), "larger than 4 MiB"),
        ("read_modules", gzip.compress(bytes(256 * MIB), 1), "more than 4 MiB"),
        ("read_modules", filled(MIB, f'"{ONE}":7,', "{", f'"{ONE}":7}}'), "problem=None"),
        ("read_modules", filled(MIB + 1, " ", "{", "}"), "larger than 1 MiB"),
        ("read_listing", filled(MIB, "{},", table, "0]}"), "Listing("),
        ("read_listing", filled(MIB + 1, "{},", table, "0]}"), "larger than 1 MiB"),
    ]
    ordinary = read("read_modules", start + end).mib
    for reader, content, expected in cases:
        done = read(reader, content)
        assert expected in done.out
        assert done.mib - ordinary < UNIT_MIB - IDLE_MIB


def assert_fits(pid, limit):
    print(f"{peak_mib(pid):.0f} MiB")
    assert peak_mib(pid) < limit


def test_the_service_with_its_sources_at_their_limits(
    agent, mixed, exporter, kubernetes, name, tmp_path
):
    vendor_files(agent, files=4, devices=256, links=48, peers=1, resources=32, size=MIB)
    exporter.text = dcgm_page(exporter)
    (tmp_path / "links").write_text(nvlinks(MIB))
    (mixed.root / "dev/kmsg").write_text(filled(8 * MIB, "x" * 99 + "\n", XID.replace("b1", "ca")))
    agent.configure(health={"dcgm_url": exporter.url}, topology={"nvlink_file": tmp_path / "links"})

    def fences():
        return kubernetes.hypervisor(name).get("status", {}).get("gpu", {}).get("fences", ())

    with agent.running():
        until(lambda: len(fences()) == 2, timeout=SECONDS)
        faults.fall_off_bus(mixed, "0000:17:00.0")
        agent.hang_up()
        until(lambda: len(fences()) == 3, timeout=SECONDS)
        assert agent.api.call("GET", "/v1/gpus").status == 200
        assert_fits(agent.pid, UNIT_MIB)


def send(connection, method, path, body, chunked=False, headers=None):
    """With `chunked`, the body is one single chunk."""
    with contextlib.closing(connection):
        connection.request(method, path, iter([body]) if chunked else body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read()


def test_api_requests(agent, cloud):
    def ask(path, body, **options):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = agent.api.connect()
        return send(connection, "PUT", path, body, **options)[0]

    def at_once(path, body, **options):
        with ThreadPoolExecutor(16) as pool:
            return set(pool.map(lambda _: ask(path, body, **options), range(16)))

    fence, large = f"/v1/fences/{ONE}", bytes(30 * MIB)
    body = filled(64 * KIB, " ", '{"reason": "x"', "}").encode()
    with agent.running(), agent.api.connect() as silent:
        cloud.wait_until_synced(agent.name)
        silent.sendall(b"POST /v1/sync HTTP/1.1\r\n")
        for chunked in (False, True):
            assert ask(fence, body, chunked=chunked) == 200
            assert ask(fence, body + b" ", chunked=chunked) == 413
            assert at_once(fence, large, chunked=chunked) == {413}
        assert ask(fence, body, headers={"X": "x" * 16_000}) == 200
        assert ask(fence, b"", headers={"X": "x" * 16 * KIB}) == 413
        assert b" 408 " in silent.recv(100)
        assert_fits(agent.pid, UNIT_MIB)


def test_the_extenders_requests(tmp_path):
    summary = {"version": 1, "free": [0], "bestScores": [0], "singleLoss": [0, 0]}
    pod = {"spec": {"containers": [{"resources": {"limits": {RESOURCE: "1"}}}]}}

    def request(count, size, **fields):
        metadata = {"name": "NAME", "annotations": {RESOURCE: json.dumps(summary)}}
        images = [{"names": ["a"], "sizeBytes": 1}] * max(0, (size // count - 250) // 34)
        node = json.dumps({"metadata": metadata, "status": {"images": images}})
        items = ",".join(node.replace("NAME", f"n{n}") for n in range(count))
        start = json.dumps({"Pod": pod | fields})[:-1]
        return f'{start}, "Nodes": {{"items": [{items}]}}}}'.ljust(size).encode()

    with Extender(tmp_path, None) as extender:

        def ask(body, path="/filter", **options):
            connection = http.client.HTTPConnection("127.0.0.1", extender.port, timeout=SECONDS)
            return send(connection, "POST", path, body, **options)

        full = request(20_000, 64 * MIB)
        assert len(full) == 64 * MIB
        with ThreadPoolExecutor(4) as pool:
            for status, answer in pool.map(lambda n: ask(full, chunked=n % 2), range(4)):
                assert (status, answer.count(b'"metadata"')) == (200, 20_000)
            assert set(pool.map(lambda _: ask(full, "/absent")[0], range(4))) == {404}
        assert len(json.loads(ask(full, "/prioritize")[1])) == 20_000
        assert ask(request(1, 62 * MIB, x=[{}] * 500_000))[0] == 200
        past = [full + b" ", request(20_001, 0), request(1, 0, x=[{}] * 4 * MIB)]
        past.append(json.dumps({"Pod": pod, "NodeNames": ["n"] * 20_001}).encode())
        for body in past:
            status, answer = ask(body)
            assert (status, b" may have " in answer) == (413, True)
        (process,) = (p for p in psutil.Process().children() if "extender" in p.cmdline())
        assert_fits(process.pid, EXTENDER_MIB)


def test_the_kubelets_list_of_pods(agent, tmp_path):
    def pods(count, size):
        return {f"pod-{n}-".ljust(size // count - 60, "x"): (RESOURCE, [ONE]) for n in range(count)}

    def warnings():
        return str(agent.api.call("GET", "/v1/gpus").json["warnings"])

    with StandInKubelet(tmp_path / "kubelet") as kubelet:
        kubelet.pods = pods(4096, 2 * MIB)
        agent.configure(kubelet=kubelet.settings | {"plugins": "vfio", "interval": 1})
        with agent.running():
            assert "The kubelet" not in warnings()
            kubelet.pods = pods(30_000, 0)
            until(lambda: "more than 4,096" in warnings(), timeout=SECONDS)
            kubelet.pods = pods(4096, 3 * MIB)
            until(lambda: "exceeds 2 MiB" in warnings(), timeout=SECONDS)
            assert_fits(agent.pid, UNIT_MIB)


@pytest.mark.parametrize("descriptors", [5, 6, 9])
def test_a_command_with_few_descriptors_says_so(agent, mixed, descriptors):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    agent.set_guests()
    command = (paths.NODE_AGENT, "--config-file", agent.config, "clean", "0000:b1:00.0")
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert (done.returncode > 0, "Traceback" in done.stderr) == (True, False), done.stderr
