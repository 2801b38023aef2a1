"""Takes the maxima or sums of a few neighbouring windows along one axis, in registers.

The strip kernels call `slide` with an item for each input position, and get one for each window. An
item is (value, place, whether it is padding before the data), where the place is the number of the
maximum's cell in its window. A sum uses only the value.
"""

import triton
import triton.language as tl

from ..common import beats, maximum


@triton.jit
def _joined(earlier: tl.tuple, later: tl.tuple, IS_MAX: tl.constexpr) -> tl.tuple:
    """Combines two items. The earlier one wins a tie, unless it is padding."""
    if IS_MAX:
        wins = beats(later[0], earlier[0]) | earlier[2]
        best = maximum(earlier[0], later[0]).to(later[0].dtype)
        return best, tl.where(wins, later[1], earlier[1]), later[2]
    else:
        return earlier[0] + later[0], later[1], later[2]


@triton.jit
def _moved(item: tl.tuple, places: tl.tensor) -> tl.tuple:
    return item[0], item[1] + places, item[2]


@triton.jit
def slide(
    items: tl.tuple,
    COUNT: tl.constexpr,
    WEIGHT: tl.constexpr,
    A: tl.constexpr,
    IS_MAX: tl.constexpr,
) -> tl.tuple:
    """Returns one item for each of COUNT windows. A cell advances the place by WEIGHT.

    If the windows all reach the last one's start, each is a suffix of the cells before that joined
    to a prefix of the rest, which takes about three joins for each window, however long it is.
    """
    LAST: tl.constexpr = (COUNT - 1) * A.stride
    results = ()
    if A.dilation == 1 and A.window > LAST + 1:
        prefixes = (_moved(items[LAST], LAST * WEIGHT),)
        for i in tl.static_range(LAST + 1, tl.constexpr(LAST + A.window)):
            longer = _joined(prefixes[len(prefixes) - 1], _moved(items[i], i * WEIGHT), IS_MAX)
            prefixes = prefixes + (longer,)
        results = (_moved(prefixes[A.window - 1], -LAST * WEIGHT),)
        for i in tl.static_range(LAST - 1, -1, -1):
            if i == LAST - 1:
                suffix = _moved(items[i], i * WEIGHT)
            else:
                suffix = _joined(_moved(items[i], i * WEIGHT), suffix, IS_MAX)
            if i % A.stride == 0:
                whole = _joined(suffix, prefixes[i + A.window - 1 - LAST], IS_MAX)
                results = (_moved(whole, -i * WEIGHT),) + results
    else:
        for i in tl.static_range(0, LAST + 1, tl.constexpr(A.stride)):
            result = items[i]
            for k in tl.static_range(1, tl.constexpr(A.window)):
                result = _joined(result, _moved(items[i + k * A.dilation], k * WEIGHT), IS_MAX)
            results = results + (result,)
    return results
