"""Selective copying and k-hop lookup, solved from their text alone."""

import random

import pytest
from support import job_for

from ablate.data.tasks import IGNORE


def rows_of(*overrides):
    """Each row as text, with the places of its answers."""
    inputs, targets = job_for("size=micro", "train.seq_len=96", *overrides).corpus.task.batch(0, 20, 96)
    for tokens, wanted in zip(inputs, targets, strict=True):
        text = bytes([*tokens.tolist(), ord(".") if wanted[-1] == IGNORE else wanted[-1]]).decode()
        yield text, [place + 1 for place, target in enumerate(wanted) if target != IGNORE]


@pytest.mark.parametrize("seed", range(4))
def test_a_selective_copy_is_the_prompt_without_its_dots(seed):
    rng = random.Random(seed)
    span, distance = rng.randint(1, 8), rng.randint(8, 40)
    for text, answers in rows_of("data=selective_copy", f"data.span={span}", f"data.distance={distance}"):
        sources = [place for place, letter in enumerate(text.partition("?")[0]) if letter != "."]
        assert [text[place] for place in sources] == [text[place] for place in answers]
        assert len(answers) == span
        assert min(answer - source for answer, source in zip(answers, sources, strict=True)) > distance


@pytest.mark.parametrize("hops", [1, 2, 4])
def test_a_lookup_follows_the_stated_links_to_their_end(hops):
    for text, answers in rows_of("data=hops", f"data.hops={hops}", "data.distance=20"):
        stated = text[: answers[0] - 1].strip(".")
        links, depths = dict(zip(stated[::2], stated[1::2], strict=True)), set()
        for place in answers:
            symbol, depth = text[place - 1], 0
            while symbol in links:
                symbol, depth = links[symbol], depth + 1
            assert symbol == text[place]
            depths.add(depth)
        assert depths == set(range(1, hops + 1))
        assert text[answers[0] - 20 : answers[0] - 1] == "." * 19
