"""The tools of docs/debugging.md."""
