"""Advice on a GGUF file, measured in the user's own llama.cpp. Nothing here needs PyTorch."""
