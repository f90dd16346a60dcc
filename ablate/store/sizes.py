"""Which parameters count when two models are held to one size.

The layers' always do. Of the tables, those count that only one of the two has: a head of its own, value embeddings, or
a plug-in's. The token table never does, since every model has one and its rows are its tokenizer. Nor does the position
table, which grows with the context and not with the model.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Size(NamedTuple):
    params_non_embedding: float
    params_own_head: float
    params_further_tables: float

    @classmethod
    def of(cls, counts: object) -> "Size":
        """From a cost, a run's record or an arm's report, or from a mapping with their keys."""
        values = counts if isinstance(counts, Mapping) else vars(counts)
        return cls(*(values[key] for key in cls._fields))

    def tables_beyond(self, other: "Size") -> float:
        """The parameters in tables that the other model lacks."""
        head = 0 if other.params_own_head else self.params_own_head
        return head + max(0, self.params_further_tables - other.params_further_tables)

    def counted_against(self, other: "Size") -> float:
        return self.params_non_embedding + self.tables_beyond(other)


def size_gap(arm: object, baseline: object) -> float:
    """By what share the arm has more of the parameters that count. It takes what `Size.of` does."""
    ours, theirs = Size.of(arm), Size.of(baseline)
    return ours.counted_against(theirs) / theirs.counted_against(ours) - 1


def have_other_tables(arm: object, baseline: object) -> bool:
    """Whether either has a table that the other lacks."""
    ours, theirs = Size.of(arm), Size.of(baseline)
    return bool(ours.tables_beyond(theirs) or theirs.tables_beyond(ours))
