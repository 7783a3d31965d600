"""The jobs that a scenario asks for. Peers' environments import this too, so it needs nothing."""

from dataclasses import dataclass

PAD = "x" * 78  # brings a payload to 100 bytes of JSON


@dataclass(frozen=True)
class Jobs:
    """Jobs numbered from `first`, dealt in turn to `lanes` keys if there are any."""

    count: int
    first: int = 0
    lanes: int = 0
    prefix: str = "key"
    cap: int = 1
    priorities: int = 1
    queues: int = 1
    delay: float | None = None

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.count)

    def key(self, number: int) -> str | None:
        return f"{self.prefix}-{number % self.lanes}" if self.lanes else None
