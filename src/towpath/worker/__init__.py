"""A worker. A job passes through fetching/, runner.py with its executors/, and completer.py."""
