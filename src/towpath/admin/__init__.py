"""What an operator can see and change. The command line and the dashboard only render it.

A view in `views.py` becomes a command and a page, and an action in `actions.py` becomes a command
and a POST route. `towpath --help` loads those two, with `cells`, `params`, `states` and `tables`,
so these import nothing heavy. They reach the database through the `Operator` that they are given.
"""
