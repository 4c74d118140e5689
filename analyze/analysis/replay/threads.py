"""Which threads drive the step, and which work beside it."""

from typing import NamedTuple

import numpy as np

from analyze.analysis.replay.queues import Queues
from analyze.analysis.scope import Scope
from analyze.model.indices import Index, as_index, exists, take

_DRIVING_SHARE = 0.5  # of the busiest thread's launches; DataParallel's threads each have about as much


class Threads(NamedTuple):
    of_events: Index  # the one that launched each
    launching: list[int]
    aside: set[int]  # of those: a prefetcher or a scheduler, say. The rest, with autograd's, take turns at the step


def find_threads(scope: Scope, queues: Queues) -> Threads:
    thread = take(as_index(scope.linked.calls["thread"]), queues.call)
    launching, launches = np.unique(thread[exists(thread)], return_counts=True)
    in_backward = scope.launches["phase"].gather(queues.launch).is_in(["backward", "recompute"]).fill_null(False)
    runs_backward = np.isin(launching, thread[in_backward.to_numpy()])
    is_aside = ~runs_backward & (launches < _DRIVING_SHARE * launches[~runs_backward].max(initial=0))
    return Threads(thread, launching.tolist(), set(launching[is_aside].tolist()))
