"""The wire formats, and the HTTP that carries them."""
