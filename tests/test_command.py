"""The kvattn command, as a user meets it."""

import ctypes
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import vulkan_sdk

BUILD = Path(os.environ.get("KVATTN_BUILD_DIR", "build")).absolute()
KVATTN = BUILD / "bin" / "kvattn"

needs_vulkan = pytest.mark.skipif(sys.platform == "darwin", reason="macOS builds without Vulkan")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses what only Linux has")


def kvattn(*arguments, program=KVATTN, stdin="", **variables):
    return subprocess.run(
        [program, *arguments],
        input=stdin,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def report(*arguments, **variables):
    result = kvattn(*arguments, "--json", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_info_lists_formats_and_follows_the_forced_instruction_set():
    info = report("info", KVATTN_ISA="portable")
    assert info["instruction_set"] == "portable"
    portable = {"backend": "cpu", "variant": "portable", "available": True}
    assert portable | {"device": 0, "device_name": info["processor"]} in info["backends"]
    bits = {entry["name"]: entry["bits_per_value"] for entry in info["formats"]}
    assert (bits["q8_0"], bits["turbo3"]) == (8.5, 3.125)
    assert "turbo4a" in kvattn("info").stdout


def test_bench_reports_each_shape_in_each_format():
    flags = ("--queries", "32,1", "--keys", "1024", "--formats", "f16,q8_0/q4_0", "--repeats", "1")
    prefill, decode = report("bench", *flags)["shapes"]
    assert (prefill["queries"], decode["queries"]) == (32, 1)
    for shape, rate, ceiling in [
        (prefill, "gflops", "f32_ceiling_gflops"),
        (decode, "gb_per_s", "read_ceiling_gb_per_s"),
    ]:
        sizes = [row["cache_bytes"] // (1024 * 8) for row in shape["results"]]
        assert sizes == [256 + 256, 136 + 72]
        for row in shape["results"]:
            assert row["error_bound"] == (1e-5 if row["format"] == "f16" else 2e-4)
            assert 0 < row["error"] < row["error_bound"]
            assert (row["caches"] > 1) == (shape is decode)
            assert row["workspace_bytes"] > 0
            assert row["share_of_ceiling"] == pytest.approx(row[rate] / shape[ceiling])
            arithmetic = shape.get("int16_ceiling_gflops", shape["f32_ceiling_gflops"])
            reading = row["gb_per_s"] / shape["read_ceiling_gb_per_s"] if shape is decode else 0
            roofline = max(reading, row["gflops"] / arithmetic)
            assert row["share_of_roofline"] == pytest.approx(roofline)


@pytest.mark.parametrize("mask", ["dense", "causal"])
def test_bench_counts_only_the_keys_in_a_window(mask):
    flags = ("--queries", "32", "--keys", "1024", "--window", "100", "--formats", "f16", "-r", "1")
    (row,) = report("bench", *flags, "--mask", mask)["shapes"][0]["results"]
    assert row["gflops"] * row["milliseconds"] * 1e6 == pytest.approx(32 * 32 * 100 * 512)
    assert row["error"] < 1e-5


def test_bench_takes_row_lists():
    flags = (
        "--queries",
        "32,1",
        "--keys",
        "1024",
        "--batches",
        "2",
        "--formats",
        "q8_0",
        "-r",
        "1",
    )
    for shape in report("bench", *flags, "--rows", "dense,consecutive,scattered")["shapes"]:
        assert [row["rows"] for row in shape["results"]] == ["dense", "consecutive", "scattered"]
        assert all(0 < row["error"] < 1e-5 for row in shape["results"])


def test_a_preset_leaves_out_the_formats_that_its_head_size_rules_out():
    table = kvattn("bench", "encoder", "--repeats", "1").stdout
    assert "q4_0" in table
    assert "turbo3" not in table


def test_check_passes_on_every_available_backend():
    checked = report("check")
    assert checked["passed"]
    available = {entry["variant"] for entry in report("info")["backends"] if entry["available"]}
    assert {row["variant"] for row in checked["results"]} == available - {"float64"}


PORTABLE = ("check", "--backend", "cpu", "--variant", "portable")


def started_cases(*flags):
    result = kvattn(*PORTABLE, "--events", *flags)
    assert result.returncode == 0, result.stderr
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert all(event["cases"] == 1 and event["kernels"] for event in events[1::2])
    return [(event["starting"], event["family"], event["case"]) for event in events[::2]]


def test_check_takes_a_variant_and_families():
    flags = ("--family", "Masks,lengths")
    listed = report(*PORTABLE, *flags, "--list")
    assert listed["variants"] == [{"backend": "cpu", "variant": "portable"}]
    assert [entry["family"] for entry in listed["families"]] == ["lengths", "masks"]
    checked = report(*PORTABLE, *flags)
    assert (checked["passed"], checked["complete"]) == (True, True)
    rows = [{"family": row["family"], "cases": row["cases"]} for row in checked["results"]]
    assert rows == listed["families"]


def test_check_under_a_time_limit_visits_each_case_once_and_any_prefix_is_a_sample():
    flags = ("--family", "lengths,logit_options", "--seconds", "1000")
    cases = started_cases(*flags)
    sizes = [entry["cases"] for entry in report(*PORTABLE, *flags, "--list")["families"]]
    assert len({case[1:] for case in cases}) == len(cases) == sum(sizes)
    assert {family for _, family, _ in cases[:2]} == {"lengths", "logit_options"}
    formats = {case.split(",")[0] for _, family, case in cases[:10] if family == "lengths"}
    assert formats == {"f16", "q8_0", "turbo3"}  # the list has a third of its length in each
    assert started_cases(*flags, "--skip", str(len(cases) - 3)) == cases[-3:]


def test_check_says_what_did_not_fit_in_the_time():
    flags = (*PORTABLE, "--family", "lengths", "--seconds", "0")
    checked = report(*flags)
    (row,) = checked["results"]
    assert (checked["passed"], checked["complete"], row["cases"]) == (True, False, 1)
    table = kvattn(*flags).stdout
    assert f"1 of {row['cases_left'] + 1}" in table
    assert f"{row['cases_left']} cases were not run" in table


def test_a_check_of_no_case_fails():
    result = kvattn(*PORTABLE, "--skip", "1000000", "--json")
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
    assert "no case was checked" in result.stderr


def test_check_reports_a_misspelt_instruction_set():
    result = kvattn("check", KVATTN_ISA="portible")
    assert result.returncode != 0
    assert "did you mean portable?" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --formats q40", "'q40' (did you mean q4_0?)"),
        ("bench --keys 32kb", "kb"),
        ("bench --keys 0x40", "--keys: '0x40' is not a whole decimal number"),
        ("bench --queries 1,0X2k", "--queries: '0X2k' is not"),
        ("bench --threads 0x2", "--threads: '0x2' is not"),
        ("bench --repeats 0x2", "--repeats: '0x2' is not"),
        ("check --backend cpu --device 0x0", "--device: '0x0' is not"),
        ("check --skip 0x10", "--skip: '0x10' is not"),
        ("check --seconds 0x1", "--seconds: '0x1' is not a decimal number"),
        ("check --seconds nan", "--seconds: 'nan' is not"),
        ("bench --mask casual", "did you mean causal?"),
        ("bench lama-decode", "did you mean llama-decode?"),
        ("check --backend vulcan", "did you mean vulkan?"),
        ("check --family mask", "did you mean masks?"),
        ("check --backend cpu --variant portible", "did you mean portable?"),
        ("check --variant portable", "--backend"),
        ("check --seconds -1", "--seconds"),
        ("check --skip -1", "--skip"),
        ("check --events --json", "excludes"),
        ("bnech", "did you mean bench?"),
        ("bench --head-size 80 --formats q4_0", "pad it to 96"),
        ("bench --heads 7", "must divide"),
        ("bench --keys 0", "--keys"),
        ("bench --keys 2000000000", "this machine has"),
        ("bench gpt9", "llama-decode"),
        ("run", "needs a program"),
        ("run --", "needs a program"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    result = kvattn(*arguments.split())
    assert result.returncode > 0
    assert message in result.stderr
    assert result.stdout == ""


def test_names_take_any_case_and_counts_take_a_suffix():
    flags = (
        "--keys",
        "1k,2K",
        "--formats",
        "Q8_0",
        "--backend",
        "CPU",
        "--mask",
        "None",
        "-r",
        "1",
    )
    shapes = report("bench", "Small-Decode", *flags)["shapes"]
    assert [shape["keys"] for shape in shapes] == [1024, 2048]
    assert shapes[0]["results"][0]["format"] == "q8_0"


def test_leading_zeros_do_not_make_a_number_octal():
    flags = ("--keys", "0100,010k", "--heads", "018", "--formats", "f16", "-r", "09", "-t", "010")
    result = report("bench", "small-decode", *flags)
    assert [shape["keys"] for shape in result["shapes"]] == [100, 10240]
    assert (result["shapes"][0]["heads"], result["threads"]) == (18, 10)


def test_a_misspelt_variable_is_reported():
    result = kvattn("info", KVATTN_ISA="portible")
    assert result.returncode > 0
    assert "KVATTN_ISA is 'portible' (did you mean portable?)" in result.stderr


def test_run_passes_arguments_and_input_untouched():
    words = ["--help", "two words", "$(exit 1)", "", "--", "[a,b]"]
    result = kvattn("run", "--", "sh", "-c", 'printf "%s\\n" "$@"; cat', "sh", *words, stdin="in")
    assert result.stdout.split("\n") == [*words, "in"]
    assert "the plug-in was not used: sh never created a ggml backend" in result.stderr


@pytest.mark.parametrize(("script", "status"), [("exit 37", 37), ("kill -TERM $$", -15)])
def test_run_ends_as_the_program_did_and_leaves_nothing(script, status, tmp_path):
    assert kvattn("run", "sh", "-c", script, TMPDIR=str(tmp_path)).returncode == status
    assert list(tmp_path.iterdir()) == []


def test_run_names_a_missing_program():
    result = kvattn("run", "--", "no-such-program")
    assert result.returncode == 127
    assert result.stderr == "kvattn: cannot run no-such-program: No such file or directory\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_run_passes_signals_on(number):
    script = f"trap 'exit 42' {int(number)}; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [KVATTN, "run", "--", "sh", "-c", script],
        stdout=subprocess.PIPE,
        start_new_session=True,  # away from the terminal that the tests may run in
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 42


@needs_linux
def test_a_signal_to_the_process_group_arrives_once():
    program = """import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.killpg(0, signal.SIGUSR1)
count = 0
while signal.sigtimedwait([signal.SIGUSR1], 0.5):
    count += 1
print(os.getpid(), count)"""
    with subprocess.Popen(
        [KVATTN, "run", "--", sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.communicate()[0].split() == [str(process.pid), "1"]


@needs_linux
@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
def test_the_program_keeps_every_processor(setting):
    ask = ("grep", "Cpus_allowed_list", "/proc/self/status")
    usual = kvattn(*ask[1:], program=ask[0]).stdout
    assert kvattn("run", "--", *ask, **setting).stdout == usual
    preload = str(BUILD / "lib" / "libggml-kvattn.so")
    assert kvattn(*ask[1:], program=ask[0], LD_PRELOAD=preload, **setting).stdout == usual


@pytest.mark.parametrize("directory", ["", "/no/such/directory"])
def test_run_does_without_a_usable_tmpdir(directory):
    result = kvattn("run", "--", "sh", "-c", 'echo "[$TMPDIR]"', TMPDIR=directory)
    assert (result.returncode, result.stdout) == (0, f"[{directory}]\n")
    assert "the plug-in was not used" in result.stderr


@pytest.mark.parametrize("adopts_orphans", [False, pytest.param(True, marks=needs_linux)])
def test_the_program_has_no_child_or_descriptor_of_ours(adopts_orphans):
    program = """import os
print(sorted(os.listdir("/dev/fd")))
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no child")"""
    alone = kvattn("-c", program, program=sys.executable).stdout
    assert "no child" in alone
    set_child_subreaper = 36
    ours = subprocess.check_output(
        [KVATTN, "run", "--", sys.executable, "-c", program],
        text=True,
        preexec_fn=lambda: adopts_orphans and ctypes.CDLL(None).prctl(set_child_subreaper, 1),
    )
    assert ours == alone


@needs_linux
@pytest.mark.parametrize(("setting", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_the_default_thread_count_follows_a_containers_quota(setting, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    # In a mount namespace of its own, where a made-up group allows one processor's time.
    limit = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu &&
        echo 100000 100000 | tee cpu.max >cpu/cpu.max && exec "$@" """
    limited = ("--map-root-user", "--mount", "sh", "-c", limit, "sh")
    if kvattn(*limited, "true", program="unshare").returncode != 0:
        pytest.skip("this user cannot have a mount namespace")
    result = kvattn(*limited, KVATTN, "info", "--json", program="unshare", **setting)
    assert json.loads(result.stdout)["threads"] == threads


def test_the_program_does_not_outlive_a_killed_run(tmp_path):
    with subprocess.Popen(
        [KVATTN, "run", "--", "sh", "-c", "echo ready; exec sleep 60"],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as process:
        process.stdout.readline()
        process.kill()
        process.communicate(timeout=30)  # the pipe stays open while the program lives


def test_run_works_from_a_path_with_spaces(tmp_path):
    copy = tmp_path / "my build"
    shutil.copytree(BUILD / "lib", copy / "lib", ignore=shutil.ignore_patterns("*.a"))
    (copy / "bin").mkdir()
    program = shutil.copy(KVATTN, copy / "bin")
    if sys.platform == "darwin":
        result = kvattn("run", "--", program, "info", program=program, DYLD_PRINT_LIBRARIES="1")
        assert result.returncode == 0
        assert "libkvattn-interpose.dylib" in result.stderr
    else:
        result = kvattn("run", "--", "cat", "/proc/self/maps", program=program)
        assert str(copy / "lib" / "libggml-kvattn.so") in result.stdout


@needs_vulkan
def test_a_vulkan_software_driver_is_listed_but_used_only_when_named():
    icd = vulkan_sdk.lavapipe() / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"
    driver = {"VK_ICD_FILENAMES": str(icd)}
    info = report("info", **driver)
    (device,) = [entry for entry in info["devices"] if entry["backend"] == "vulkan"]
    assert (device["device"], device["software"], device["available"]) == (0, True, True)
    assert not any(entry["available"] for entry in info["backends"] if entry["backend"] == "vulkan")

    bench = ("bench", "-b", "vulkan", "--queries", "16", "--keys", "64", "--formats", "turbo3")
    assert "is a software driver" in kvattn(*bench, **driver).stderr
    assert "vulkan has 1" in kvattn("check", "-b", "vulkan", "--device", "1", **driver).stderr
    (row,) = report(*bench, "--device", "0", **driver)["shapes"][0]["results"]
    assert row["kernel"].startswith("vulkan tiled prefill")
    assert 0 < row["error"] < 1e-10


@needs_vulkan
def test_info_says_when_there_is_no_vulkan_driver():
    info = report("info", VK_ICD_FILENAMES="/dev/null")
    reasons = {entry["reason"] for entry in info["backends"] if entry["backend"] == "vulkan"}
    assert reasons == {"there is no Vulkan driver"}
