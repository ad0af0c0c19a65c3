"""Names llama.cpp's server. This is apart from the adapter so that choosing an engine imports no HTTP client."""

PROGRAM = "llama-server"
HOW_TO_INSTALL = "Install llama.cpp, such as with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
