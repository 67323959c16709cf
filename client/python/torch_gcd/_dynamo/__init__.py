"""Dynamo's graph before either route takes it: what it shows, and the edits that it needs."""
