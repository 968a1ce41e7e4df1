"""The exchange between ranks: its plan, the rows on the wire, dispatch and combine."""

from moedist.comm.wire import bytes_sent

__all__ = ["bytes_sent"]
