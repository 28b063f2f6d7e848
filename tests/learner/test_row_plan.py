import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.learner.row_plan import fixed_pass_sizes, plan_minibatch
from vla_rl.rollout.buffer import ROW


def index_of(holders, has_prefix=False):
    rows = np.zeros(len(holders), ROW)
    rows["rank"] = holders
    rows["has_prefix"] = has_prefix
    return rows


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=60), st.integers(1, 9))
def test_every_row_runs_once_beside_rows_of_its_kind(entries, size):
    rows = index_of(*zip(*entries, strict=True))
    trained = []
    for this_pass in plan_minibatch(rows, 4, {True: size, False: size}):
        assert len(set(rows["has_prefix"][np.concatenate(this_pass.positions)])) == 1
        for positions, count in zip(this_pass.positions, this_pass.counts, strict=True):
            assert 1 <= len(positions) <= size
            assert (np.diff(rows["rank"][positions]) >= 0).all()
            trained += positions[:count].tolist()
    assert sorted(trained) == list(range(len(rows)))


def test_rows_are_shared_evenly_and_only_the_surplus_moves():
    rows = index_of([0] * 50 + [1] * 13 + [3])
    passes = plan_minibatch(rows, 4, {False: 8})
    assert [this_pass.counts for this_pass in passes] == [[8] * 4] * 2
    moved = sum((rows["rank"][this_pass.positions[rank]] != rank).sum() for this_pass in passes for rank in range(4))
    assert moved == 50 - 16


@pytest.mark.parametrize(
    ("step_rows", "world_size", "size"), [(136, 8, 9), (96, 16, 6), (3000, 8, 16), (125, 8, 16), (17, 1, 16)]
)
def test_the_fixed_size_shrinks_only_where_padding_would_be_dear(step_rows, world_size, size):
    assert fixed_pass_sizes(np.zeros(3 * step_rows, bool), 3, world_size, limit=16) == {False: size}


def test_a_few_rows_without_a_stored_prefix_get_small_passes():
    rng = np.random.default_rng(0)
    rows = index_of(rng.integers(8, size=15_000), has_prefix=rng.random(15_000) < 0.95)
    sizes = fixed_pass_sizes(rows["has_prefix"], 12, 8, limit=64)
    passes = [this_pass for minibatch in np.split(rows, 12) for this_pass in plan_minibatch(minibatch, 8, sizes)]
    assert sum(8 * this_pass.size for this_pass in passes) < 1.1 * len(rows)


def test_passes_shrink_with_the_share_of_chunks_that_is_drawn():
    epoch = np.zeros(3 * 128, bool)
    assert fixed_pass_sizes(epoch, 3, world_size=8, limit=16) == {False: 16}
    assert fixed_pass_sizes(epoch, 3, world_size=8, limit=16, chunk_share=0.5) == {False: 8}
