"""The tasks that a handler has started: whether they still move, and which failures each knows of.

A failure becomes final when a step or a wait begins in code that could have seen it. If the failure
ended its task, that is only code which awaited or cancelled the task, or was cancelled because of
it. So one failure among twenty gathered steps is retried, though the others went on.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from towpath.handler import awaiting
from towpath.handler.calls import current_task
from towpath.storage.calls.journal import Entry

# Failures, and other such lists. Tasks share them, so passing knowledge on costs nothing.
Knowledge = list["Entry | Knowledge"]


class Node:
    """One task."""

    __slots__ = ("group", "has_ended", "knows", "task", "tree", "watchers")

    def __init__(self, tree: "TaskTree", knows: Knowledge | None = None) -> None:
        self.tree = tree
        self.knows = knows
        self.task: asyncio.Task[Any] | None = None
        self.watchers: list[Node] = []  # they learn what it knows when it ends
        self.group: object = None  # the TaskGroup that it is a member of
        self.has_ended = False

    def learn(self, more: Entry | Knowledge | None) -> None:
        if more:
            self.knows = [self.knows or [], more]

    def moves(self) -> None:
        """Its task is about to take a step. An eager one does so before its factory has it."""
        self.tree.moves += 1
        if self.task is None and (task := asyncio.current_task()):
            self.tree.adopt(task, self)

    def watch(self, other: "Node") -> None:
        other.watchers.append(self)
        if other.has_ended:
            self.learn(other.knows)


class TaskTree:
    """For one event loop's thread."""

    def __init__(self, root: asyncio.Task[Any] | None) -> None:
        self.moves = 0
        self.live: dict[asyncio.Task[Any], Node] = {}  # all but the root
        self.root = Node(self)
        self.root.task = root
        self._failing: dict[Node, BaseException] = {}  # raised in them, and not yet their end
        self._unwatched: list[Node] = []  # they ended knowing of one, with nobody waiting
        self._causes: dict[object, Knowledge] = {}  # by TaskGroup: what its dead members knew
        self._cause: Knowledge | None = None  # of the cancellation that is being passed down

    def node_of(self, task: asyncio.Task[Any] | None) -> Node | None:
        return self.root if task and task is self.root.task else self.live.get(task)  # type: ignore[arg-type]

    def current(self) -> Node | None:
        return self.node_of(current_task())

    def new_node(self) -> Node:
        """For a task that the current one is about to start."""
        self.moves += 1
        parent = self.current()
        return Node(self, parent.knows if parent else None)

    def adopt(self, task: asyncio.Task[Any], node: Node | None = None) -> Node:
        """The task's own `cancel` and `add_done_callback` then show who cancels or awaits it. That
        works with any class of task, so an application's own factory can stay.
        """
        if known := self.node_of(task):
            return known
        node = self.live[task] = node or Node(self, self.root.knows)
        node.task = task
        cancel, add_done_callback = task.cancel, task.add_done_callback

        def noting_cancel(*args: Any, **kwargs: Any) -> bool:
            outer, self._cause = self._cause, self._cancelling(node)
            try:
                return cancel(*args, **kwargs)
            finally:
                self._cause = outer

        def noting_callback(callback: Callable[..., object], /, **options: Any) -> None:
            self._awaiting(node, callback)
            add_done_callback(callback, **options)

        add_done_callback(lambda _: self._ended(node))
        task.cancel, task.add_done_callback = noting_cancel, noting_callback  # type: ignore[method-assign]
        return node

    def blocks(self, node: Node, future: object) -> None:
        """The task has yielded this. An `await` of a task may call none of its methods."""
        if isinstance(future, asyncio.Task) and (other := self.live.get(future)):
            node.watch(other)

    def _cancelling(self, node: Node) -> Knowledge | None:
        self.moves += 1
        if canceller := self.current():
            canceller.watch(node)
        cause = canceller.knows if canceller else self._cause or self._causes.get(node.group)
        node.learn(cause)
        return cause

    def _awaiting(self, node: Node, callback: Callable[..., object]) -> None:
        watcher = self.current()
        if found := awaiting.group_of(callback):
            node.group, watcher = found[0], self.node_of(found[1])
        if watcher:
            watcher.watch(node)

    def _ended(self, node: Node) -> None:
        assert node.task
        task, root = node.task, self.root.task
        self.moves += 1
        node.has_ended = True
        del self.live[task]
        if not node.knows:  # so that it is freed at once
            del task.cancel, task.add_done_callback
            return
        if root and awaiting.was_blocked_on(root, task):
            node.watchers.append(self.root)
        for watcher in node.watchers:
            watcher.learn(node.knows)
        if awaiting.has_failed(task):
            self._failing.pop(node, None)
            if node.group and not task.cancelled():
                self._causes[node.group] = [self._causes.get(node.group, []), node.knows]
        if not node.watchers:
            self._unwatched.append(node)

    def fail(self, node: Node, entry: Entry, error: BaseException) -> None:
        node.learn(entry)
        self._failing[node] = error

    def is_unwinding_besides(self, nodes: list[Node]) -> bool:
        """Whether another task is cleaning up after a failure, which may yet end it."""
        return any(
            node not in nodes and node.task and awaiting.is_handling(node.task, error)
            for node, error in self._failing.items()
        )

    def acted_on_by(self, callers: list[Node]) -> Iterator[Entry]:
        """The failures that these tasks, each beginning a step or a wait, could have seen. A task
        that caught its failure may have told anyone, and so may one that looked at a dead task.
        """
        public = [
            node for node in self._unwatched if node.task and awaiting.was_looked_at(node.task)
        ]
        public = [node for node in public if not node.watchers]
        if self._unwatched:
            self._unwatched = [node for node in self._unwatched if node.knows and not node.watchers]
        pending = [node.knows for node in (*callers, *self._failing, *public) if node.knows]
        self._failing.clear()
        while pending:
            known = pending.pop()
            while known:  # emptied, since all of it is now final
                if isinstance(each := known.pop(), list):
                    pending.append(each)
                else:
                    yield each
