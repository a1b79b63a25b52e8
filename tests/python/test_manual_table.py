"""How `make bench` turns timings into the manual's table."""

import pytest

from bench import manual
from bench.contest import ContestError, Result
from bench.whole_model import Contestant


def result(name, pair, seconds, right=True):
    speed, share = 1e9 / seconds, 0.003 / seconds
    return Result("row", 1, pair, name, seconds, True, speed, {}, share, None, 0, right, None)


def test_a_peer_counts_only_where_it_ran_and_was_right():
    results = [result("kvattn", "f16", 0.1), result("kvattn", "q4_0", 0.004)]
    results += [result("ggml", "f16", 0.25), result("ggml", "q4_0", 1, right=False)]
    assert list(manual.kernel_lines(results)) == [
        ("row", "GB/s", "10.0, 250", "3, 75", "2.5, wrong", "not run, not run")
    ]


def test_a_wrong_answer_of_ours_gives_no_table():
    with pytest.raises(ContestError, match="out of bounds"):
        list(manual.kernel_lines([result("kvattn", "f16", 0.1, right=False)]))


def test_a_model_is_held_against_the_hosts_best_setting_for_each_step():
    timings = [(True, 1, 1), (False, 2, 8), (False, 4, 3)]
    contestants = [Contestant(None, "f16", 1, *each) for each in timings]
    assert [(line[2], line[4]) for line in manual.model_lines(contestants)] == [
        ("512", "2.0"),
        ("32.0", "3.0"),
    ]


def test_the_page_has_one_place_for_the_table():
    assert len(manual.TABLE.findall(manual.PAGE.read_text())) == 1
