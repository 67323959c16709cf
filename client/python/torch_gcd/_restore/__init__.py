"""GCD_RESTORE: saves what Dynamo made of a frame, so that a later process need not trace it.

An *entry* holds that outcome, and the *facts* on which it rests: a digest of each thing that the
trace looked at. A later process uses the entry only if every fact holds there too. A stale frame is
a wrong answer and a needless trace is a few seconds, so whatever cannot be described is not saved.

Start with main.py.
"""
