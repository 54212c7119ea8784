"""One running session, and its dict."""
