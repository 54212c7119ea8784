"""All the agent code of the analytics assistant. The web application is in `app.py`."""

import pandas as pd

from addenda import Agent, Defer, tool

INSTRUCTIONS = (
    "You are a data analyst. The user's table is the pandas DataFrame `df`. Show charts with "
    "plt.show(). Put a table that the user may want to download in the variable `result`."
)


def open_assistant(model, user, warehouse):
    """The user's own session. It holds their variables and waiting calls across restarts."""

    @tool(tag="write")
    def save_table(name: str, table: pd.DataFrame) -> str:
        """Save a table in the warehouse. Only when the user asks for that."""
        return warehouse.save(user, name, table)

    return Agent(
        model,
        session_id=f"analytics-{user}",
        workspace=None,
        builtins=False,
        instructions=INSTRUCTIONS,
        tools=[save_table],
        approve=lambda request: Defer(),
    )
