"""Records outside the process: in files, in a shared folder and on other ranks."""
