"""A run that branches from another's checkpoint."""

import shutil
from dataclasses import dataclass

from ablate.records.files import staged
from ablate.records.run import Parent, RunFolder, RunRecord


@dataclass(frozen=True)
class Fork:
    folder: RunFolder
    record: RunRecord
    step: int
    keeps_runtime: bool  # whether the parent's precision, kernel, compiling and threads still apply
    is_of_trunk: bool = False  # whether the job would have taken these very steps itself, so that it is no other run

    @property
    def parent(self) -> Parent:
        return Parent(folder=self.folder.path.name, hash=self.record.hash, code=self.record.code, step=self.step)

    def begin(self, folder: RunFolder) -> None:
        """Give a folder its parent's past, from which it then resumes like any run."""
        if self.step and not folder.checkpoint(self.step).exists():
            with folder.metrics_after(self.folder.metrics(quiet=True)[: self.step]):
                pass
            with staged(folder.checkpoint(self.step)) as draft:
                shutil.copytree(self.folder.checkpoint(self.step), draft)
