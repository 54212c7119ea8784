"""The data that prompts and sandboxes hold: plain and rich values, frames and images."""
