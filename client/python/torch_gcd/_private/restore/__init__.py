"""Dynamo's internals, as restoring needs them. Only the releases in _frames.py import these."""
