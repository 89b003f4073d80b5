"""A thin client for `pinfold serve`. Every rule is the server's."""

from ._client import Client, serve
from ._session import Result, Session
from ._transport import PinfoldError

__all__ = ["Client", "PinfoldError", "Result", "Session", "serve"]
