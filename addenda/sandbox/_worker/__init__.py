"""What runs inside the sandbox. It needs nothing of Linux, and nothing of addenda's environment."""
