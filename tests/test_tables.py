import random
import re

import pytest

from ablate.tables import table
from ablate.terminal import duration


@pytest.mark.parametrize("seed", range(20))
def test_a_table_fits_100_columns_and_breaks_no_number(seed):
    rng = random.Random(seed)
    numbers = {f"n{index}": [f"{rng.uniform(-1e6, 1e6):+,.4f}" for _ in range(3)] for index in range(rng.randint(1, 9))}
    names = [" ".join(["norm_placement=post"] * rng.randint(1, 6)) for _ in range(3)]
    notes = ["about 1,234 more seeds should settle it " * rng.randint(1, 4)] * 3
    text = table({"arm": names, **numbers, "note": notes}, [False, *[True] * len(numbers), False]).plain
    assert max(map(len, text.splitlines())) <= 100
    assert {number for column in numbers.values() for number in column} <= set(text.split())
    assert not re.search(r"1,(?!\d)", text)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (42.4, "42 s"),
        (200, "3 min 20 s"),
        (1510, "25 min"),
        (7500, "2 h 5 min"),
        (30 * 3600, "30 h"),
        (9.4 * 86400, "9.4 days"),
        (107925159 * 3600, "12,000 years"),
    ],
)
def test_times_read_as_a_person_says_them(seconds, words):
    assert duration(seconds) == words
