"""`out=llamacpp`: llama.cpp's server, on token ids."""
