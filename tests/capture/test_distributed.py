import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nanhunt.capture.archive import read_capture
from tests.capture.ranks import SCENARIOS
from tests.capture.situations import assert_same


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.capture.ranks"]
    ranks = [subprocess.Popen([*command, str(rank), folder], cwd=Path(__file__).parents[2]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]  # a deadlock ends in gloo's timeout
    return folder


def seen(folder, scenario):
    return [torch.load(folder / f"seen{rank}.pt")[scenario] for rank in range(2)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ranks_stay_equal_and_only_the_guilty_one_captures(scenario, folder):
    innocent, guilty = seen(folder, scenario)
    assert_same(innocent["states"], guilty["states"])
    assert innocent["scale"] == guilty["scale"]
    assert innocent["finite"] and guilty["finite"]
    assert all(weight.isfinite().all() for weight in guilty["states"][-1][0].values())
    (path,) = (folder / scenario).iterdir()
    manifest = read_capture(path).manifest
    assert (manifest.rank, manifest.step) == (1, 8)


@pytest.mark.parametrize("scenario", ["skip", "raise", "scaler", "after the cap", "two updates"])
def test_all_ranks_skip_together(scenario, folder):
    for rank in seen(folder, scenario):
        assert rank["failures"] == (2 if scenario == "after the cap" else 1)
        assert_same(rank["states"][8], rank["states"][7])
        assert not torch.equal(rank["states"][11][0]["head.weight"], rank["states"][8][0]["head.weight"])


def test_every_rank_raises_and_names_the_guilty_one(folder):
    for rank in seen(folder, "raise"):
        (message,) = rank["raised"]
        assert "from rank 1." in message
