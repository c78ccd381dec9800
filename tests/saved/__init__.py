"""Records outside the process: files, `cache_dir` and other ranks."""
