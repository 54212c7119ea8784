"""A live, cached state for an agent in another framework. Each module needs its own extra."""

__all__: list[str] = []
