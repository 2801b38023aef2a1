"""The Mamba example learns as a plain loop does, keeps documents apart, and generates."""

from unittest import mock

import numpy as np
import pytest

from examples import mamba
from jaxgpuops._checks.comparing import assert_close


@pytest.fixture(scope="module")
def trained():
    with mock.patch.multiple(mamba, BATCH=2, LENGTH=64):
        return mamba.main(steps=40, compared=5)


def test_it_learns_as_a_plain_loop_does(trained):
    _, ours, plain = trained
    assert_close(ours[:5], plain, 1e-4)
    assert ours[-1] < 0.7 * ours[0]


def test_one_step_at_a_time_gives_the_logits_of_the_document_alone(trained):
    params, document = trained[0], mamba.encode("The class")
    cache = mamba.empty_cache(1)
    expected, _ = mamba.next_logits(params, np.int32([document]), cache)
    for token in np.int32([*mamba.encode("Another one."), *document]):
        logits, cache = mamba.next_logits(params, token[None, None], cache)
    assert_close(logits, expected, 1e-4)
