"""The exchange between ranks: its plan, the rows on the wire, dispatch and combine."""

from moedist.comm.public import Dispatched, combine, dispatch
from moedist.comm.wire import bytes_sent

__all__ = ["Dispatched", "bytes_sent", "combine", "dispatch"]
