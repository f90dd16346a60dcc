import heapq
import random
from collections import Counter

import pytest

from ablate.errors import UsageError
from ablate.execute.seats import PoolSettings, Seats, visible_gpus

FAKE = ["GPU-a", "3", "GPU-c", "7", "9"]


@pytest.mark.parametrize("seed", range(40))
def test_uneven_jobs_never_oversubscribe_a_gpu_or_leave_room_unused(seed):
    rng = random.Random(seed)
    gpus = FAKE[: rng.randint(1, 5)]
    settings = PoolSettings(jobs_per_gpu=rng.randint(1, 3), gpus_per_job=rng.randint(1, len(gpus)))
    seats, waiting, running, now = Seats(settings, gpus, cores=16, jobs=60), 60, [], 0.0
    while waiting or running:
        while waiting and (seat := seats.take()):
            assert len(set(seat.gpus)) == settings.gpus_per_job
            heapq.heappush(running, (now + rng.paretovariate(1), waiting, seat))
            waiting -= 1
        load = Counter(gpu for *_, seat in running for gpu in seat.gpus)
        assert set(load) <= set(gpus)
        assert max(load.values()) <= settings.jobs_per_gpu
        assert not waiting or sum(load[gpu] < settings.jobs_per_gpu for gpu in gpus) < settings.gpus_per_job
        now, _, seat = heapq.heappop(running)
        seats.give_back(seat)


def test_jobs_spread_out_before_they_share():
    seats = Seats(PoolSettings(jobs_per_gpu=2, devices=(1, 3)), FAKE, cores=8, jobs=9)
    assert [seats.take().gpus for _ in range(4)] == [("3",), ("7",), ("3",), ("7",)]
    assert seats.take() is None


@pytest.mark.parametrize(("cpu_jobs", "jobs", "expected"), [(None, 99, (8, 1)), (None, 2, (2, 4)), (3, 99, (3, 2))])
def test_cpu_threads_are_divided(cpu_jobs, jobs, expected):
    seats = Seats(PoolSettings(cpu_jobs=cpu_jobs), [], cores=8, jobs=jobs)
    assert (seats.capacity, seats.take().threads) == expected


@pytest.mark.parametrize("fields", [{"devices": (5,)}, {"devices": (1, 1)}, {"gpus_per_job": 6}, {"cpu_jobs": 2}])
def test_impossible_settings(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        Seats(PoolSettings(**fields), FAKE, cores=8, jobs=9)


def test_the_parents_visible_devices_are_respected(monkeypatch):
    monkeypatch.setattr("ablate.execute.seats._count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-b")
    assert visible_gpus() == ["5", "GPU-b"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus() == ["0", "1"]
