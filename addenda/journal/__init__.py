"""What is kept: a session's events, its folder and its blobs. Users read them through `lab`."""

__all__: list[str] = []
