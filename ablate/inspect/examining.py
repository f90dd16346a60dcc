"""A stored run's diagnosis, with its batches at hand where a spike needs them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ablate.analysis.diagnosis import Diagnosis, diagnose
from ablate.errors import UsageError
from ablate.records.run import Row, RunFolder

if TYPE_CHECKING:
    from ablate.jobs.reopening import Batches

log = logging.getLogger(__name__)


class ExaminedRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.rows = folder, folder.metrics()

    def diagnosis(self, against: Sequence[Row] | None = None) -> Diagnosis:
        return diagnose(self.folder.record(), self.rows, against, self._is_odd)

    def healthy_step(self) -> int:
        """The last checkpoint before the first sign."""
        return self.folder.last_checkpoint_before(self.diagnosis().unhealthy_from if self.rows else None)

    def batch_text(self, step: int) -> list[str]:
        return self._batches.text(step) if self._batches else []

    def _is_odd(self, step: int) -> bool | None:
        return self._batches.is_unusual(step) if self._batches else None

    @cached_property
    def _batches(self) -> "Batches | None":
        from ablate.jobs.reopening import Batches

        try:
            return Batches(self.folder)
        except UsageError as error:
            log.warning(f"Its batches cannot be looked at: {error}")
            return None
