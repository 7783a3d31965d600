"""Steps that note their calls and their effects."""

import collections

from towpath import current_job


class Declined(Exception):
    pass


class Work:
    def __init__(self):
        self.done = []
        self.calls = collections.Counter()

    def do(self, name, fails=0):
        """It fails that many times."""
        self.calls[name] += 1
        if self.calls[name] <= fails:
            raise Declined(name)
        self.done.append(name)
        return name

    async def step(self, name, fails=0):
        async def call():
            return self.do(name, fails)

        return await current_job().step(name, call)

    def sync_step(self, name, fails=0):
        return current_job().sync.step(name, self.do, name, fails)
