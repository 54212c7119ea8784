"""addenda's state in other people's frameworks and front ends. Each module needs its own extra."""

__all__: list[str] = []
