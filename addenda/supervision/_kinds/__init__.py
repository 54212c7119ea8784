"""The kinds of agent that come with addenda. The registry loads each when it is asked for."""
