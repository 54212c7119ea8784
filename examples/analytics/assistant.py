"""All the agent code of the analytics assistant. The web application is in `app.py`."""

import pandas as pd

from addenda import Agent, tool

INSTRUCTIONS = (
    "You are a data analyst. The user's table is the pandas DataFrame `df`. Show charts with "
    "plt.show(). Put a table that the user may want to download in the variable `result`."
)


def open_assistant(session_id, warehouse):
    """The user's own session. Any replica can open it, with its variables and waiting calls."""

    @tool(tag="write")
    def save_table(name: str, table: pd.DataFrame | pd.Series) -> str:
        """Save a table in the warehouse, in place of any of that name. Only when asked to."""
        return warehouse.save(name, table)

    return Agent(
        owner=warehouse.user,
        session_id=session_id,
        workspace=None,
        builtins=False,
        instructions=INSTRUCTIONS,
        tools=[save_table],
        context=warehouse.contents,
    )


def open_for_run(run, warehouse):
    """Open the assistant for a message, and give it the upload if it has not had that one."""
    agent = open_assistant(run.session_id, warehouse)
    if agent.session.get("upload") != warehouse.upload:
        run.variables["df"] = warehouse.uploaded_table()
    return agent
