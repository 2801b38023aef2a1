"""Which tests the quick selection and CI's hold. Both depend on nothing but the tests' names."""

import collections
import random

CI_STEPS = (5, 2)  # one case in five, and half of those if that still leaves four or more
QUICK_STEP = 7


def one_in(step, groups):
    """Whether each item is chosen, given its group: one of every `step` in a group, or all of few.

    The place of the chosen one varies, so that no parameter of a cross product is always left out.
    """
    sizes, seen = collections.Counter(groups), collections.Counter()
    flags = []
    for group in groups:
        turn, place = divmod(seen[group], step)
        chosen = random.Random(turn).randrange(min(step, sizes[group] - turn * step))
        flags.append(place == chosen or sizes[group] < 4)
        seen[group] += 1
    return flags


def select(items, selection):
    """Returns the pytest items of `"ci"` or of `"quick"`, which is a part of it."""
    for step in CI_STEPS:
        flags = zip(items, one_in(step, [item.nodeid.partition("[")[0] for item in items]))
        items = [i for i, flag in flags if flag or i.get_closest_marker("every_case_in_ci")]
    items = [item for item in items if not item.get_closest_marker("slow")]
    if selection == "quick":
        flags = one_in(QUICK_STEP, [item.path for item in items])
        items = [item for item, flag in zip(items, flags) if flag]
    return items
