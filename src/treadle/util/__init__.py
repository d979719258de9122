"""What several layers share: text, files, threads, signals and subprocesses."""
