"""Every architecture of transformers is right or refused, and `architectures.toml` says which."""

import tomllib
from pathlib import Path

import pytest
from sweep import ARCHITECTURES, outcomes

LISTED = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text())


@pytest.mark.parametrize("name", [one for one in ARCHITECTURES if one not in LISTED["not_run"]])
def test_against_eager_attention(name):
    results = outcomes(name)
    kinds = [result.partition(":")[0] for result in results]
    if name in LISTED["own_attention"]:
        assert kinds == ["refused"], results
        assert "has attention of its own" in results[0]
    elif name in LISTED["no_attention"]:
        assert results == ["no attention"]
    elif name in LISTED["cache_refused"]:
        assert kinds == ["right", "refused"], results
    else:
        assert set(results) == {"right"}


def test_the_list_names_only_architectures_that_exist():
    assert {name for names in LISTED.values() for name in names} <= set(ARCHITECTURES)
