import json


def test_a_board_is_laid_out_as_fixed_partitions(make):
    bench = make("a100")

    def classes(*choice):
        done = bench("generate", "nova-conf", *choice)
        assert done.status == 0, done.err
        lines = (line for line in done.out.splitlines() if line.startswith("device_spec"))
        found = {}
        for spec in (json.loads(line.partition("=")[2]) for line in lines):
            found.setdefault(spec.get("resource_class"), []).append(spec["address"])
        return found

    expected = {"8X_P3": 3, "4X_P8": 8, "2X_P17": 17, "1X_P33": 33, "1X_P34": 34}
    assert classes("--partition", ",".join(bench.board.gpus(3)), "--partitions", "1+4+1+2") == {
        f"CUSTOM_NVIDIA_A100_80GB_{name}": bench.board.gpus(n) for name, n in expected.items()
    }
    odd = f"{bench.board.addresses[2]},{bench.board.addresses[3]}"
    for choice, status, cause in (
        (("--partition", odd), 1, "(module 2, 3) is no NVSwitch partition"),
        (("--partitions", "4+3"), 1, "3 GPUs are no NVSwitch partition"),
        (("--partitions", "8+8+1"), 1, "does not fit"),
        (
            ("--partition", "19", "--partition", "23", "--partition", "27", "--partitions", "8"),
            1,
            "not fit",
        ),
        (("--partition", "1", "--partition", "3"), 1, "share a GPU"),
        (("--partitions", "four"), 2, "4+2+1+1"),
    ):
        done = bench("generate", "flavors", *choice)
        assert (done.status, cause in done.err) == (status, True), done.err
    bench.partitions()
    bench.board.set(running=False)
    assert len(classes("--partitions", "8+8")) == 2
    loose = bench("generate", "flavors", "--passthrough", "all")
    assert ("gpu.multi" in loose.out, "one to a guest" in loose.err) == (False, True)
