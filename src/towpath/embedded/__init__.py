"""A private PostgreSQL server, for development and tests."""

from towpath.embedded.binaries import find_binaries
from towpath.embedded.server import EmbeddedServer, throwaway

__all__ = ["EmbeddedServer", "find_binaries", "throwaway"]
