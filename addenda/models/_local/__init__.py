"""`local:`, a model that addenda fetches and serves itself with llama.cpp."""
