"""Keeps passwords from error trackers, which report the variables of a traceback's frames."""

from types import TracebackType

from towpath.errors import TowpathError


class HidingFrames:
    """An error of towpath's leaves this block without the frames, or the causes, from inside it.
    The function that has the block must itself have no password in a variable.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if isinstance(error, TowpathError) and frames:
            frames.tb_next = error.__cause__ = error.__context__ = None
