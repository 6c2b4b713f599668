"""Sizes and durations mean what they do to the command."""

from datetime import timedelta

import pytest

import gpulease

SIZES = ["8G", "8g", "8GB", "8Gi", " 8 GiB", "8192M", "1.5G", ".1G", "1025K", "12.5 %", "0.019%", "ALL", "0.01T"]
DURATIONS = ["500ms", "90s", "1h30m", " 1h 30 min ", "1.5H", "2d", "48:00:05", "1-02:03:04", "0", "0.0001s"]
NOT_SIZES = ["", "8", "0G", "-1G", "1,5G", "8X", "1e3M", "101%", "0.001%", "1025T", "８G"]
NOT_DURATIONS = ["", "30", "-5s", "10:00", "1h30", "h", "5x", "00:61:00", "1,5h", "3651d"]


def test_both_read_the_same(host, client):
    for at, size in enumerate(SIZES):
        duration = DURATIONS[at % len(DURATIONS)]
        theirs = client.get(host.run(["reserve", "--mem", size, "--grace", duration])).request
        host.run(f"release {client.explain().lease.id}")
        ours = gpulease.request(size, grace=duration)
        fields = ["mem_mib", "mem_basis_points", "mem_all", "grace"]
        assert [getattr(ours, field) for field in fields] == [getattr(theirs, field) for field in fields], size


@pytest.mark.parametrize("keyword, texts", [("mem", NOT_SIZES), ("grace", NOT_DURATIONS)])
def test_both_refuse_the_same(host, keyword, texts):
    for text in texts:
        host.run(["reserve", f"--{keyword}={text}"], status=2)
        with pytest.raises(gpulease.Invalid):
            gpulease.request(**{"mem": "1G", keyword: text})


def test_pythons_own_values():
    assert gpulease.request("auto", time=timedelta(hours=1)).time_limit.seconds == 3600
    assert gpulease.request("1G", gpu_ids=[1, "0:1"]).gpu_ids == ["1", "0:1"]
    with pytest.raises(ValueError, match="did you mean '8G'"):
        gpulease.request(8)
    for keywords in [{"time": 30}, {"time": timedelta(-1)}, {"gpus": 0}, {"priority": "urgent"}]:
        with pytest.raises(gpulease.Invalid):
            gpulease.request("1G", **keywords)
