"""Settings, from flags, the environment and files, and the agent that they make."""
