"""The demo, and what it shares with the tests that run llama.cpp."""
