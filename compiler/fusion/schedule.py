"""Orders tasks so that updates can happen in place and memory is freed early."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from compiler.fusion.kernels import Task
from compiler.fusion.materialization import Leaf


def schedule(
    tasks: Sequence[Task], results: Sequence[Leaf], successors: Mapping[Leaf, Leaf]
) -> list[Task]:
    """The order in which to run them. `successors` maps a loop's next state to its present one."""
    readers: dict[Leaf, list[Task]] = defaultdict(list)
    for task in tasks:
        for leaf in task.inputs:
            readers[leaf].append(task)
    for task in tasks:
        _read_before(task, [r for leaf in task.updates.values() for r in readers[leaf]])
    for task in tasks:
        replaced = (successors[leaf] for leaf in task.outputs if leaf in successors)
        _read_before(task, [reader for leaf in replaced for reader in readers[leaf]])
    return _thriftiest_first(tasks, set(results), readers)


def _read_before(writer: Task, readers: Sequence[Task]) -> None:
    for reader in readers:
        if reader is not writer and not writer.may_precede([reader]):
            reader.followers[writer] = None


def _thriftiest_first(
    tasks: Sequence[Task], results: set[Leaf], readers: Mapping[Leaf, list[Task]]
) -> list[Task]:
    """Keeps the program's order, but runs a task as soon as it frees as much as it takes."""
    temporaries = {leaf for task in tasks for leaf in task.outputs} - results
    unread = {leaf: len(readers.get(leaf, ())) for leaf in temporaries}
    waiting = Counter(follower for task in tasks for follower in task.followers)
    done: dict[Task, None] = {}
    ready: list[tuple[bool, int]] = []

    def offer(task: Task) -> None:
        taken = sum(leaf.shape.nbytes for leaf in task.outputs if leaf in temporaries)
        freed = sum(leaf.shape.nbytes for leaf in task.inputs if unread.get(leaf) == 1)
        heapq.heappush(ready, (taken > freed, task.number))

    for task in tasks:
        if not waiting[task]:
            offer(task)
    while ready:
        task = tasks[heapq.heappop(ready)[1]]
        if task in done:
            continue
        done[task] = None
        for leaf in temporaries.intersection(task.inputs):
            unread[leaf] -= 1
            if unread[leaf] == 1:
                last = next(reader for reader in readers[leaf] if reader not in done)
                if not waiting[last]:
                    offer(last)
        for follower in task.followers:
            waiting[follower] -= 1
            if not waiting[follower]:
                offer(follower)
    assert len(done) == len(tasks), "fusion made a cycle"
    return list(done)
