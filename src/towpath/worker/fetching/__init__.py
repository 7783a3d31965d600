"""Fetching jobs: when to ask the database for more, and for which queues."""
