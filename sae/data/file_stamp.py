"""Detection of a file that is rewritten while its rows are being read lazily."""

from dataclasses import dataclass
from pathlib import Path

from sae.errors import UserError


@dataclass(frozen=True)
class FileStamp:
    """The size and the modification time of `path` when it was opened."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> "FileStamp":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def has_changed(self) -> bool:
        return self != FileStamp.from_path(self.path)

    def check_unchanged(self) -> None:
        """Raise `UserError` if the file has been written or replaced."""
        if self.has_changed():
            raise UserError(
                f"{self.path} was modified while in use, so its rows would mix two versions.",
                "Restore the file and pass --resume, or start again with the new contents.",
            )
