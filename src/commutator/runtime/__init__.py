"""Discovery, and streaming calls between processes."""
