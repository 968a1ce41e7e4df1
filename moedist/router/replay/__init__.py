"""Routing replay: recording which experts a router chooses, and making a later forward take the same ones.

model/replay.py has the blocks that a user enters. This is unrelated to runtime/replay, which replays kernel launches.
"""
