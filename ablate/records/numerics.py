"""The label of the numerics that a run was trained with. `jobs/numerics.py` has today's versions."""

from collections.abc import Mapping

from pydantic import BaseModel

from ablate.spec import digest

Versions = Mapping[str, int]  # by part; a part that is not listed is at version 1

# Release fcb79f9 labelled its runs with this hash of its source. Every part was at version 1 then.
_FIRST_CODE = "1220455cf8e7"


class EarlierNumerics(BaseModel):
    """What a run was trained with, up to the step after which it was resumed under other numerics."""

    until_step: int
    code: str
    numerics: dict[str, int]


def code_of(versions: Versions) -> str:
    risen = {part: version for part, version in versions.items() if version > 1}
    return digest(risen)[:12] if risen else _FIRST_CODE
