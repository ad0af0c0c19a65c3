"""`out=llamacpp` starts llama.cpp's server, and uses it on token ids."""
