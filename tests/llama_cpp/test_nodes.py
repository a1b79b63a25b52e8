"""What the plug-in owes a host: its thread count, its abort callback, and declining cleanly."""

import pytest

from scripts import plugin

SUCCESS, ABORTED = 0, 1
Q4_K = 12


@pytest.mark.parametrize("threads", [1, 5])
def test_uses_the_hosts_thread_count_and_logs_a_kernel_once(compute, threads):
    report, log = compute(threads=threads)
    assert report == {"statuses": [SUCCESS] * 2, "new_threads": threads - 1, "output": [3]}
    assert len(plugin.kernels_in(log)) == 1, log


def test_honours_the_abort_callback(compute):
    report, log = compute(abort=True)
    assert report["statuses"] == [ABORTED] * 2
    assert report["output"] == [-1]
    assert plugin.kernels_in(log), log


@pytest.mark.parametrize(
    ("unknown", "reason"), [({"k_type": Q4_K}, "type q4_K"), ({"parameter": 7}, "a parameter")]
)
def test_leaves_what_it_does_not_know_to_the_host(compute, way_in, unknown, reason):
    report, log = compute(**unknown)
    assert log.count("kvattn: declined") == 1, log
    assert reason in log
    assert plugin.kernels_in(log) == []
    if way_in == "wrapped":
        assert (report["statuses"], report["output"]) == ([SUCCESS] * 2, [3])
        assert reason in plugin.unused_reason(log)
    else:
        assert report["statuses"] == []


@pytest.mark.parametrize("way_in", ["wrapped"])
@pytest.mark.parametrize(
    "variable",
    [f"KVATTN_{name}" for name in ("BACKEND", "DEVICE", "GPU", "ISA", "LOG", "PRECISION")],
)
def test_a_misspelt_setting_is_named_and_the_host_carries_on(compute, variable):
    report, log = compute({variable: "quickest"})
    assert report["output"] == [3]
    assert f"{variable} is 'quickest'; choose from" in plugin.unused_reason(log)
