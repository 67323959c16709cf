"""Every use of PyTorch's private API. A new release of PyTorch should need changes only here."""
